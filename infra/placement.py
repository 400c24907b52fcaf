"""Which worker goes on which device. Pure arithmetic, so that every layout can be tested anywhere."""

from collections.abc import Sequence
from dataclasses import dataclass

from pawl.components.errors import InputError
from pawl.components.recipe.schema import Recipe

_THREADS_PER_GPU = 8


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
    engines: list[int]
    graders: list[int]
    threads: int
    spread: bool

    @property
    def on_gpu(self) -> bool:
        return "GPU" in self.bundles[0]

    @property
    def shared(self) -> bool:
        return not set(self.trainers).isdisjoint(self.engines)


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
    trainers, engines = recipe.train.backend.workers, recipe.rollout.engine.replicas
    if resources.colocate or not gpus:
        trainers, engines = trainers or gpus or resources.nodes, engines or gpus or resources.nodes
    else:
        trainers = trainers or max(gpus - engines if engines else -(-gpus // 2), 1)
        engines = engines or max(gpus - trainers, 1)
    first_engine = 0 if resources.colocate else trainers
    devices = max(trainers, first_engine + engines)
    if gpus and devices > gpus:
        raise InputError(
            f"train.backend.workers ({trainers}) and rollout.engine.replicas ({engines}) need {devices} GPUs with "
            f"resources.colocate {str(resources.colocate).lower()}, but there are {gpus}."
        )

    cores = min(node.cpus for node in nodes) / (gpus_per_node or -(-devices // resources.nodes))
    cores = min(cores, _THREADS_PER_GPU) if gpus else cores
    bundle: dict[str, float] = {"CPU": int(cores) or int(cores * 100) / 100} | ({"GPU": 1} if gpus else {})
    return Placement(
        bundles=[bundle] * devices,
        trainers=list(range(trainers)),
        engines=list(range(first_engine, first_engine + engines)),
        # Graders work while the models wait, so they use the same cores.
        graders=[index % devices for index in range(recipe.environment.workers)],
        threads=max(int(cores), 1),
        spread=resources.nodes > 1 and not gpus,
    )
