"""A run's trainer, engine and grader pools, and how trainer and engine share devices and weights."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from pawl.components.handles import Progress
from pawl.components.inputs import Inputs
from pawl.infra.cluster import cluster_hardware
from pawl.infra.placement import Placement, plan_placement
from pawl.infra.pool import Pool, Site
from pawl.infra.stop import Stop
from pawl.infra.workers.engine import EngineWorker
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.trainer import TrainerWorker

_QUIET_WAIT_SECONDS = 10


class Pools:
    def __init__(self, placement: Placement, site: Site, setup: WorkerSetup) -> None:
        gpus = (0.5 if placement.shared else 1) * placement.on_gpu
        python = setup.recipe.rollout.engine.python
        self.trainer_pool: Pool[TrainerWorker] = Pool("trainer", site, placement.trainers, gpus)
        self.engine_pool: Pool[EngineWorker] = Pool("engine", site, placement.engines, gpus, python)
        self.graders: Pool[GraderWorker] = Pool("grader", site, placement.graders)
        self.all: tuple[Pool[Any], ...] = (self.trainer_pool, self.engine_pool, self.graders)
        self.placement = placement
        self.trainer_at: Progress | None = None  # None while the weights are those of no whole step.
        self.engine_is_current = False  # Whether the engines have the trainer's weights.
        self._setup = setup
        self._awake: Pool[Any] | None = None

    def start_missing(self) -> None:
        """Start the pools that are not up. A new trainer or engine holds the base model."""
        kinds = zip(self.all, (TrainerWorker, EngineWorker, GraderWorker), strict=True)
        missing = {pool: kind for pool, kind in kinds if not pool.is_up}
        setup = replace(self._setup, launch_id=uuid.uuid4().hex)
        try:
            starting = {pool: pool.start(kind, setup) for pool, kind in missing.items()}
            for pool, kind in missing.items():
                pool.wait(starting[pool], kind)
        except BaseException:
            for pool in missing:
                pool.stop()
            raise
        if self.trainer_pool in missing or self.engine_pool in missing:
            self.engine_is_current = self.trainer_pool in missing and self.engine_pool in missing
        if self.placement.shared:
            self._awake = self.engine_pool
            self.trainers()

    def stop_lost(self) -> list[str]:
        """Stop the pools that have lost a worker, as ranks cannot go on without each other. Returns their names."""
        lost = [pool for pool in self.all if pool.has_lost_a_worker()]
        for pool in lost:
            pool.stop()
        return [pool.name for pool in lost]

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
        more, is_first = [True], True
        while all(more):
            bucket, is_first = self.trainer_pool.submit(0, TrainerWorker.next_weight_bucket, is_first), False
            loading = [engines.submit(rank, EngineWorker.load_weight_bucket, bucket) for rank in range(len(engines))]
            more = engines.wait(loading, EngineWorker.load_weight_bucket)
        engines.call(EngineWorker.commit_weights, version)
        self.engine_is_current = True


@contextmanager
def reserve_pools(inputs: Inputs, directory: Path, stop: Stop, note: Callable[[str], None]) -> Iterator[Pools]:
    """Takes the devices. The workers have yet to be started."""
    placement = plan_placement(inputs.recipe, cluster_hardware())
    with ExitStack() as stack:
        group = placement_group(placement.bundles, "SPREAD" if placement.spread else "PACK")
        stack.callback(remove_placement_group, group)
        if not group.wait(_QUIET_WAIT_SECONDS):
            note(f"Waiting for Ray to free {len(placement.bundles)} x {placement.bundles[0]}.")
            while not group.wait(1):
                stop.check()
        on_gpu, single_node = placement.on_gpu, len(ray.nodes()) == 1
        setup = WorkerSetup(
            inputs.recipe, inputs.model, inputs.reward_code, directory, on_gpu, placement.threads, single_node
        )
        pools = Pools(placement, Site(group, directory, stop), setup)
        for pool in pools.all:
            stack.callback(pool.stop)
        yield pools
