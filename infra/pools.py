"""A run's pools, and how those that hold a model share devices and weights."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any
from uuid import uuid4

import ray
from ray.util.placement_group import placement_group, remove_placement_group

from pawl.components.handles import Progress
from pawl.components.inputs import Inputs
from pawl.components.recipe.data_rules import needs_gpu_graders
from pawl.infra.cluster import cluster_hardware
from pawl.infra.placement import Placement, plan_placement
from pawl.infra.pool import Pool, Result, Site, Worker
from pawl.infra.stop import Stop
from pawl.infra.workers.engine import EngineWorker
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.trainer import CriticWorker, TrainerWorker

_QUIET_WAIT_SECONDS = 10
# Only numbers for Ray, by which every pool fits on one GPU. The bundle has reserved all of it.
_GPU_SHARE, _GRADER_GPU_SHARE = 0.25, 0.001


class Pools:
    """A pool that the algorithm does not need is empty, and is not among `all`."""

    def __init__(self, placement: Placement, site: Site, setup: WorkerSetup) -> None:
        gpus, python = _GPU_SHARE * placement.on_gpu, setup.recipe.rollout.engine.python
        grader_gpus = _GRADER_GPU_SHARE * (placement.on_gpu and needs_gpu_graders(setup.recipe))
        self.trainer_pool: Pool[TrainerWorker] = Pool("trainer", site, placement.trainers, gpus)
        self.critic_pool: Pool[TrainerWorker] = Pool("critic", site, placement.critics, gpus)
        self.engine_pool: Pool[EngineWorker] = Pool("engine", site, placement.engines, gpus, python)
        self.graders: Pool[GraderWorker] = Pool("grader", site, placement.graders, grader_gpus)
        pools: tuple[Pool[Any], ...] = (self.trainer_pool, self.critic_pool, self.engine_pool, self.graders)
        self._kinds = dict(zip(pools, (TrainerWorker, CriticWorker, EngineWorker, GraderWorker), strict=True))
        self.all = [pool for pool in pools if len(pool)]
        self.learners = [pool for pool in (self.trainer_pool, self.critic_pool) if len(pool)]
        self.placement = placement
        self.trainer_at: Progress | None = None  # Of all the learners. None while they are at no whole step.
        self.engine_is_current = False  # Whether the engines have the trainer's weights.
        self._setup = setup
        self._awake: list[Pool[Any]] = []

    def start_missing(self) -> None:
        """Start the pools that are not up. A new one holds the base model."""
        missing = [pool for pool in self.all if not pool.is_up]
        try:
            starting = [pool.start(self._kinds[pool], replace(self._setup, launch_id=uuid4().hex)) for pool in missing]
            for pool, references in zip(missing, starting, strict=True):
                pool.wait(references, self._kinds[pool])
        except BaseException:
            for pool in missing:
                pool.stop()
            raise
        if self.trainer_pool in missing or self.engine_pool in missing:
            self.engine_is_current = self.trainer_pool in missing and self.engine_pool in missing
        self._awake = [pool for pool in self.all if pool is not self.graders]
        self.trainers()

    def stop_lost(self) -> list[str]:
        """Stop the pools that have lost a worker, as ranks cannot go on without each other. Returns their names."""
        lost = [pool for pool in self.all if pool.has_lost_a_worker()]
        for pool in lost:
            pool.stop()
        return [pool.name for pool in lost]

    def holding(self, pool: Pool[Worker]) -> Pool[Worker]:
        """The pool, in possession of its devices."""
        if self.placement.shared and self._awake != [pool]:
            for other in self._awake:
                if other is not pool:
                    other.call(_sleep)
            pool.call(_wake)
            self._awake = [pool]
        return pool

    def trainers(self) -> Pool[TrainerWorker]:
        return self.holding(self.trainer_pool)

    def engines(self) -> Pool[EngineWorker]:
        return self.holding(self.engine_pool)

    def on_learners(self, method: Callable[..., Result], *args: Any) -> list[list[Result]]:
        """The same call on the trainer and the critic, by pool and rank: in turns if they share devices."""
        if self.placement.shared:
            return [self.holding(pool).call(method, *args) for pool in self.learners]
        calls = [[pool.submit(rank, method, *args) for rank in range(len(pool))] for pool in self.learners]
        return [pool.wait(references, method) for pool, references in zip(self.learners, calls, strict=True)]

    def send_weights(self, version: int) -> None:
        """Trainer to engines through Ray's object store, a bucket at a time. The driver holds only references."""
        engines, trainers = self.engines(), self.trainer_pool
        more, is_first = [True], True
        while all(more):
            bucket, *others = (
                trainers.submit(n, TrainerWorker.next_weight_bucket, is_first) for n in range(len(trainers))
            )
            loading = [engines.submit(rank, EngineWorker.load_weight_bucket, bucket) for rank in range(len(engines))]
            # Together, since the first rank may be waiting for one that has failed.
            more, is_first = engines.wait([*loading, *others], EngineWorker.load_weight_bucket)[: len(engines)], False
        engines.call(EngineWorker.commit_weights, version)
        self.engine_is_current = True


def _sleep(worker: Any) -> None:
    worker.sleep()


def _wake(worker: Any) -> None:
    worker.wake()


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
            inputs.recipe,
            inputs.model,
            inputs.algorithm,
            inputs.reward_code,
            directory,
            on_gpu,
            placement.threads,
            single_node,
        )
        pools = Pools(placement, Site(group, directory, stop), setup)
        for pool in pools.all:
            stack.callback(pool.stop)
        yield pools
