"""A run's trainer, engine and grader pools, and how trainer and engine share devices and weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from pawl.components.inputs import Inputs
from pawl.infra.cluster import cluster_hardware
from pawl.infra.placement import Placement, plan_placement
from pawl.infra.pool import Pool
from pawl.infra.workers.engine import EngineWorker
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.trainer import TrainerWorker

_QUIET_WAIT_SECONDS = 10


class Pools:
    def __init__(self, placement: Placement, group: PlacementGroup, engine_python: str | None = None) -> None:
        gpus = (0.5 if placement.shared else 1) * placement.on_gpu
        self.trainer_pool: Pool[TrainerWorker] = Pool("trainer", group, placement.trainers, gpus)
        self.engine_pool: Pool[EngineWorker] = Pool("engine", group, placement.engines, gpus, engine_python)
        self.graders: Pool[GraderWorker] = Pool("grader", group, placement.graders)
        self.all: tuple[Pool[Any], ...] = (self.trainer_pool, self.engine_pool, self.graders)
        self.placement = placement
        self.engine_version: int | None = None
        self._awake: Pool[Any] | None = None

    def start(self, setup: WorkerSetup) -> None:
        kinds = (TrainerWorker, EngineWorker, GraderWorker)
        starting = [pool.start(kind, setup) for pool, kind in zip(self.all, kinds, strict=True)]
        for pool, kind, references in zip(self.all, kinds, starting, strict=True):
            pool.wait(references, kind)
        self.engine_version = 0  # It has loaded the base model itself.
        if self.placement.shared:
            self.engine_pool.call(EngineWorker.sleep)
            self._awake = self.trainer_pool

    def trainers(self) -> Pool[TrainerWorker]:
        """The trainer pool, in possession of its devices."""
        if self._awake is self.engine_pool:
            self.engine_pool.call(EngineWorker.sleep)
            self.trainer_pool.call(TrainerWorker.wake)
            self._awake = self.trainer_pool
        return self.trainer_pool

    def engines(self) -> Pool[EngineWorker]:
        """The engine pool, in possession of its devices."""
        if self._awake is self.trainer_pool:
            self.trainer_pool.call(TrainerWorker.sleep)
            self.engine_pool.call(EngineWorker.wake)
            self._awake = self.engine_pool
        return self.engine_pool

    def send_weights(self, version: int) -> None:
        """Trainer to engines through Ray's object store, a bucket at a time. The driver holds only references."""
        engines = self.engines()
        self.engine_version = None
        more = [True]
        while all(more):
            bucket = self.trainer_pool.submit(0, TrainerWorker.next_weight_bucket)
            loading = [engines.submit(rank, EngineWorker.load_weight_bucket, bucket) for rank in range(len(engines))]
            more = engines.wait(loading, EngineWorker.load_weight_bucket)
        engines.call(EngineWorker.commit_weights, version)
        self.engine_version = version


@contextmanager
def open_pools(inputs: Inputs, run_directory: Path, note: Callable[[str], None]) -> Iterator[Pools]:
    placement = plan_placement(inputs.recipe, cluster_hardware())
    with ExitStack() as stack:
        group = placement_group(placement.bundles, "SPREAD" if placement.spread else "PACK")
        stack.callback(remove_placement_group, group)
        if not group.wait(_QUIET_WAIT_SECONDS):
            note(f"Waiting for Ray to free {len(placement.bundles)} x {placement.bundles[0]}.")
            group.ready().future().result()
        pools = Pools(placement, group, inputs.recipe.rollout.engine.python)
        for pool in pools.all:
            stack.callback(pool.stop)
        single_node = len(ray.nodes()) == 1
        pools.start(
            WorkerSetup(inputs.recipe, inputs.model, run_directory, placement.on_gpu, placement.threads, single_node)
        )
        yield pools
