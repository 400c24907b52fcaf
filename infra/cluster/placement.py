"""Decides which worker goes on which device. This is pure arithmetic, so that every layout can be tested anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain

from pawl.components.config.derived import hosts_by_name, is_interactive, teacher_key
from pawl.components.config.schema import Recipe, ResourceSettings
from pawl.components.engines import ENGINES, engine_spec
from pawl.components.engines.capabilities import can_share_weights
from pawl.components.errors import InputError

_THREADS_PER_GPU = 8
_TRAINERS, _CRITICS, _ENGINES = "train.backend.workers", "algorithm.critic.workers", "rollout.engine.replicas"


@dataclass(frozen=True)
class Hardware:
    """The cores and GPUs of one node."""

    cpus: int
    gpus: int


@dataclass(frozen=True)
class Placement:
    """The bundle index of every worker. A bundle is one device: a GPU with some cores, or a part of a node's cores."""

    bundles: list[dict[str, float]]
    trainers: list[int]
    critics: list[int]
    engines: list[int]  # The first bundle of each replica. An engine with `runs_in_trainer` has none.
    graders: list[int]
    threads: int
    bundles_per_node: int
    teachers: dict[int, list[int]] = field(default_factory=dict)  # Teachers with equal weights use the first's pool.
    trainer_samples: bool = False  # Whether the engine runs in the trainer's processes.
    shares_weights: bool = False  # Whether it then samples from the trainer's own weights.

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.bundles[0]

    @property
    def bundles_by_node(self) -> list[list[dict[str, float]]]:
        """The bundles of each node. GPUs fill one node after another, so that consecutive ranks stay together."""
        size = self.bundles_per_node
        return [self.bundles[first : first + size] for first in range(0, len(self.bundles), size)]

    @property
    def shared(self) -> bool:
        return not set(self.trainers).isdisjoint(chain(self.critics, self.engines, *self.teachers.values()))

    @property
    def shares_gpus(self) -> bool:
        return self.on_gpu and self.shared


def stated_hardware(resources: ResourceSettings) -> list[Hardware]:
    """Return the nodes that the recipe asks for. `gpus_per_node: auto` counts as no GPUs."""
    gpus = 0 if resources.gpus_per_node == "auto" else resources.gpus_per_node
    return [Hardware(_THREADS_PER_GPU * max(gpus, 1), gpus)] * resources.nodes


def plan_placement(recipe: Recipe, cluster: Sequence[Hardware], teachers: Sequence[int] | None = None) -> Placement:
    """Place a recipe's workers on a cluster. `teachers` lists those with distinct weights, if that is known yet."""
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
        _require_even_division(recipe, key, len(pools[key]), is_stated and not recipe.train.allow_uneven_batch)
    devices = max(bundles[-1] for bundles in pools.values()) + 1
    if gpus and devices > gpus:
        sizes = " and ".join(f"{key} ({len(bundles)})" for key, bundles in pools.items())
        raise InputError(
            f"{sizes} need {devices} GPUs with resources.colocate {str(resources.colocate).lower()}, "
            f"but there are {gpus}."
        )

    if (spec := engine_spec(recipe)).runs_in_trainer and len(pools[_TRAINERS]) > 1 and is_interactive(recipe):
        others = " or ".join(name for name, other in ENGINES.items() if not other.runs_in_trainer)
        raise InputError(
            f"rollout.engine.type {spec.name} samples in lockstep on all its ranks, so with more than one it can "
            f"neither run episodes nor serve rollout.endpoint. Use {others}."
        )

    width = recipe.rollout.engine.tensor_parallel
    engines = pools.get(_ENGINES, [])[::width]
    per_node = gpus_per_node or -(-devices // resources.nodes)
    if any(first // per_node != (first + width - 1) // per_node for first in engines):
        raise InputError(
            f"the {width} devices of a replica must be on one node, but a node has {per_node} and the engines begin at "
            f"device {engines[0]}.",
            key="rollout.engine.tensor_parallel",
        )

    trainer_samples = _trainer_samples(recipe, pools[_TRAINERS], engines)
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
        bundles_per_node=per_node,
        teachers={index: pools[key] for index, key in teacher_keys.items()},
        trainer_samples=trainer_samples,
        shares_weights=trainer_samples and can_share_weights(recipe, len(pools[_TRAINERS])),
    )


def _trainer_samples(recipe: Recipe, trainers: list[int], engines: list[int]) -> bool:
    """Return whether the engine runs in the trainer's processes, as the built-in one does if it shares its devices."""
    engine, spec = recipe.rollout.engine, engine_spec(recipe)
    needs_process = spec.is_external or engine.python or engine.weight_transport == "files"
    return spec.runs_in_trainer or (engines == trainers and not needs_process and recipe.train.backend.type == "torch")


def _wanted_sizes(recipe: Recipe) -> dict[str, int | None]:
    """Return how many devices each pool with a model asks for, by the recipe key that sets it. None means unset."""
    sizes = {_TRAINERS: recipe.train.backend.workers}
    if recipe.critic and recipe.critic.kind == "model":
        sizes[_CRITICS] = recipe.critic.workers
    engine = recipe.rollout.engine
    if recipe.on_policy and not engine_spec(recipe).runs_in_trainer:
        sizes[_ENGINES] = engine.replicas and engine.replicas * engine.tensor_parallel
    return sizes


def _lay_out(wanted: dict[str, int | None], gpus: int, recipe: Recipe) -> dict[str, list[int]]:
    """Return each pool's bundles. Without colocation, pools of unset size divide the GPUs that the others leave."""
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
    """Check that the ranks fit the parallelism and divide the batch. A detected number of GPUs need not divide it."""
    backend = recipe.train.backend
    if ranks % backend.rank_multiple:
        degrees = " and ".join(f"{name} {degree}" for name, degree in backend.degrees.items())
        problem = f"with {degrees} the ranks must be a multiple of {backend.rank_multiple}"
        raise InputError(f"{problem}, but there are {ranks} devices.", key=key)
    if is_stated and recipe.mode == "train" and recipe.update_size % (shards := ranks // backend.ranks_per_dp_shard):
        batch = "train.batch_size" if recipe.train.batch_size else "rollout.prompts_per_step x samples_per_prompt"
        problem = f"{ranks} ranks make {shards} data-parallel shards"
        raise InputError(f"{problem}, which must divide {batch} ({recipe.update_size}).", key=key)
