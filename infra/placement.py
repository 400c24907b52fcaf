"""Which worker goes on which device. Pure arithmetic, so that every layout can be tested anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from pawl.components.errors import InputError
from pawl.components.recipe.rollout_rules import is_interactive
from pawl.components.recipe.schema import Recipe, ResourceSettings
from pawl.components.recipe.teacher_rules import hosts_by_name, teacher_key

_THREADS_PER_GPU = 8
_TRAINERS, _CRITICS, _ENGINES = "train.backend.workers", "algorithm.critic.workers", "rollout.engine.replicas"


@dataclass(frozen=True)
class Hardware:
    """One node."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Placement:
    """A bundle is a device: a GPU with some cores, or a share of the cores. Workers are listed by their bundle."""

    bundles: list[dict[str, float]]
    trainers: list[int]
    critics: list[int]
    engines: list[int]  # The first bundle of each replica. None if the trainer itself samples.
    graders: list[int]
    threads: int
    teachers: dict[int, list[int]] = field(default_factory=dict)  # By the first teacher with each checkpoint.

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.bundles[0]

    @property
    def shared(self) -> bool:
        return not set(self.trainers).isdisjoint(chain(self.critics, self.engines, *self.teachers.values()))


def stated_hardware(resources: ResourceSettings) -> list[Hardware]:
    """What the recipe says that it will run on. With `auto` it says nothing of GPUs."""
    gpus = 0 if resources.gpus_per_node == "auto" else resources.gpus_per_node
    return [Hardware(_THREADS_PER_GPU * max(gpus, 1), gpus)] * resources.nodes


def plan_placement(recipe: Recipe, cluster: Sequence[Hardware], teachers: Sequence[int] | None = None) -> Placement:
    """`teachers` are those that need a pool, once their weights have been compared."""
    resources = recipe.resources
    if len(cluster) < resources.nodes:
        raise InputError(
            f"resources.nodes is {resources.nodes}, but Ray has {len(cluster)}. RAY_ADDRESS selects a cluster."
        )
    nodes = sorted(cluster, key=lambda node: (node.gpus, node.cpus))[-resources.nodes :]
    present = min(node.gpus for node in nodes)
    gpus_per_node = present if resources.gpus_per_node == "auto" else resources.gpus_per_node
    if gpus_per_node > present:
        raise InputError(f"resources.gpus_per_node is {gpus_per_node}, but a node has only {present}.")

    gpus = gpus_per_node * resources.nodes
    teacher_keys = {x: f"{teacher_key(recipe, x)}.workers" for x in teachers or hosts_by_name(recipe)}
    wanted = _wanted_sizes(recipe) | {key: recipe.teachers[x].workers for x, key in teacher_keys.items()}
    pools = _lay_out(wanted, gpus, recipe)
    for key in [key for key in pools if key in (_TRAINERS, _CRITICS)]:
        is_stated = wanted[key] is not None or bool(gpus and resources.gpus_per_node != "auto")
        _require_even_division(recipe, key, len(pools[key]), is_stated)
    devices = max(bundles[-1] for bundles in pools.values()) + 1
    if gpus and devices > gpus:
        sizes = " and ".join(f"{key} ({len(bundles)})" for key, bundles in pools.items())
        raise InputError(
            f"{sizes} need {devices} GPUs with resources.colocate {str(resources.colocate).lower()}, "
            f"but there are {gpus}."
        )

    if recipe.rollout.engine.type == "megatron" and len(pools[_TRAINERS]) > 1 and is_interactive(recipe):
        raise InputError(
            "rollout.engine.type megatron samples in step on all its ranks, so with more than one it can neither play "
            "episodes nor serve rollout.endpoint. Use builtin, vllm or sglang."
        )

    width = recipe.rollout.engine.tensor_parallel
    engines = pools.get(_ENGINES, [])[::width]
    per_node = gpus_per_node or -(-devices // resources.nodes)
    if any(first // per_node != (first + width - 1) // per_node for first in engines):
        raise InputError(
            f"rollout.engine.tensor_parallel: the {width} devices of a replica must be on one node, but a node has "
            f"{per_node} and the engines begin at device {engines[0]}."
        )

    cores = min(node.cpus for node in nodes) / per_node
    cores = min(cores, _THREADS_PER_GPU) if gpus else cores
    bundle: dict[str, float] = {"CPU": int(cores) or int(cores * 100) / 100} | ({"GPU": 1} if gpus else {})
    return Placement(
        bundles=[bundle] * devices,
        trainers=pools[_TRAINERS],
        critics=pools.get(_CRITICS, []),
        engines=engines,
        # Graders work while the models wait, so they use the same cores.
        graders=[index % devices for index in range(recipe.environment.workers if recipe.on_policy else 0)],
        threads=max(int(cores), 1),
        teachers={index: pools[key] for index, key in teacher_keys.items()},
    )


def _wanted_sizes(recipe: Recipe) -> dict[str, int | None]:
    """The devices of the pools that hold a model, by the key that sets each."""
    sizes = {_TRAINERS: recipe.train.backend.workers}
    if recipe.critic and recipe.critic.kind == "model":
        sizes[_CRITICS] = recipe.critic.workers
    engine = recipe.rollout.engine
    if recipe.on_policy and engine.type != "megatron":
        sizes[_ENGINES] = engine.replicas and engine.replicas * engine.tensor_parallel
    return sizes


def _lay_out(wanted: dict[str, int | None], gpus: int, recipe: Recipe) -> dict[str, list[int]]:
    """With devices of their own, the pools of no stated size divide the GPUs that the others leave."""
    pools, first, resources = {}, 0, recipe.resources
    free, undecided = gpus - sum(filter(None, wanted.values())), list(wanted.values()).count(None)
    multiples = dict.fromkeys((_TRAINERS, _CRITICS), recipe.train.backend.rank_multiple)
    multiples[_ENGINES] = recipe.rollout.engine.tensor_parallel
    for key, size in wanted.items():
        multiple = multiples.get(key, 1)
        if size is None:
            if not gpus:
                size = -(-resources.nodes // multiple) * multiple
            elif resources.colocate:
                size = max(gpus // multiple, 1) * multiple if key == _ENGINES else gpus
            else:
                size = max(-(-free // undecided) // multiple, 1) * multiple
            free, undecided = free - size, undecided - 1
        pools[key] = list(range(first, first + size))
        first += 0 if resources.colocate else size
    return pools


def _require_even_division(recipe: Recipe, key: str, ranks: int, is_stated: bool) -> None:
    """A number of GPUs that was only found may leave the shares of a batch unequal, which changes no result."""
    backend = recipe.train.backend
    if ranks % backend.rank_multiple:
        degrees = " and ".join(f"{name} {degree}" for name, degree in backend.degrees.items())
        raise InputError(
            f"{key}: with {degrees} the ranks must be a multiple of {backend.rank_multiple}, "
            f"but there are {ranks} devices."
        )
    if is_stated and recipe.mode == "train" and recipe.update_size % (shares := ranks // backend.ranks_per_share):
        batch = "train.batch_size" if recipe.train.batch_size else "rollout.prompts_per_step x samples_per_prompt"
        raise InputError(
            f"{key}: {ranks} ranks make {shares} data-parallel shares, which must divide {batch} "
            f"({recipe.update_size})."
        )
