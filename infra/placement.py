"""Which worker goes on which device. Pure arithmetic, so that every layout can be tested anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass

from pawl.components.errors import InputError
from pawl.components.recipe.schema import Recipe, ResourceSettings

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
    engines: list[int]
    graders: list[int]
    threads: int
    spread: bool

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.bundles[0]

    @property
    def shared(self) -> bool:
        return not set(self.trainers).isdisjoint(self.critics + self.engines)


def plan_placement(recipe: Recipe, cluster: Sequence[Hardware]) -> Placement:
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
    pools = _lay_out(_wanted_sizes(recipe), gpus, resources)
    devices = max(bundles[-1] for bundles in pools.values()) + 1
    if gpus and devices > gpus:
        sizes = " and ".join(f"{key} ({len(bundles)})" for key, bundles in pools.items())
        raise InputError(
            f"{sizes} need {devices} GPUs with resources.colocate {str(resources.colocate).lower()}, "
            f"but there are {gpus}."
        )

    cores = min(node.cpus for node in nodes) / (gpus_per_node or -(-devices // resources.nodes))
    cores = min(cores, _THREADS_PER_GPU) if gpus else cores
    bundle: dict[str, float] = {"CPU": int(cores) or int(cores * 100) / 100} | ({"GPU": 1} if gpus else {})
    return Placement(
        bundles=[bundle] * devices,
        trainers=pools[_TRAINERS],
        critics=pools.get(_CRITICS, []),
        engines=pools.get(_ENGINES, []),
        # Graders work while the models wait, so they use the same cores.
        graders=[index % devices for index in range(recipe.environment.workers if recipe.on_policy else 0)],
        threads=max(int(cores), 1),
        spread=resources.nodes > 1 and not gpus,
    )


def _wanted_sizes(recipe: Recipe) -> dict[str, int | None]:
    """Of the pools that hold a model, by the key that sets each."""
    sizes = {_TRAINERS: recipe.train.backend.workers}
    if recipe.critic and recipe.critic.kind == "model":
        sizes[_CRITICS] = recipe.critic.workers
    if recipe.on_policy:
        sizes[_ENGINES] = recipe.rollout.engine.replicas
    return sizes


def _lay_out(wanted: dict[str, int | None], gpus: int, resources: ResourceSettings) -> dict[str, list[int]]:
    """With devices of their own, the pools of no stated size divide the GPUs that the others leave."""
    pools, first = {}, 0
    free, undecided = gpus - sum(filter(None, wanted.values())), list(wanted.values()).count(None)
    for key, size in wanted.items():
        if size is None:
            size = gpus or resources.nodes if resources.colocate or not gpus else max(-(-free // undecided), 1)
            free, undecided = free - size, undecided - 1
        pools[key] = list(range(first, first + size))
        first += 0 if resources.colocate else size
    return pools
