"""A run's pools, and how those that hold a model share devices and weights."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import ray

from pawl.components.cargo import cargo_of
from pawl.components.handles import Progress
from pawl.components.inputs import Inputs
from pawl.components.recipe.data_rules import needs_gpu_graders
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.cluster import cluster_hardware
from pawl.infra.placement import Placement, plan_placement
from pawl.infra.pool import Pool, Result, Site, Worker
from pawl.infra.reservation import Reservation, bundles_by_node
from pawl.infra.shipping import Shipment
from pawl.infra.stop import Stop
from pawl.infra.workers.engine import EngineWorker
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.rows import OfflineTrainerWorker
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.trainer import CriticWorker, TrainerWorker

# Only numbers for Ray, by which every pool fits on one GPU. The bundle has reserved all of it.
_GPU_SHARE, _GRADER_GPU_SHARE = 0.25, 0.001


class Pools:
    """A pool that the algorithm does not need is empty, and is not among `all`."""

    def __init__(self, placement: Placement, site: Site, setup: WorkerSetup, rows: Any = None) -> None:
        """`rows` is the training set, or a Ray reference to it, for the pool that draws from it."""
        gpus, python = _GPU_SHARE * placement.on_gpu, setup.recipe.rollout.engine.python
        grader_gpus = _GRADER_GPU_SHARE * (placement.on_gpu and needs_gpu_graders(setup.recipe))
        self.trainer_pool: Pool[TrainerWorker] = Pool("trainer", site, placement.trainers, gpus)
        self.critic_pool: Pool[TrainerWorker] = Pool("critic", site, placement.critics, gpus)
        self.engine_pool: Pool[EngineWorker] = Pool("engine", site, placement.engines, gpus, python)
        self.graders: Pool[GraderWorker] = Pool("grader", site, placement.graders, grader_gpus)
        pools: tuple[Pool[Any], ...] = (self.trainer_pool, self.critic_pool, self.engine_pool, self.graders)
        trainer_kind = TrainerWorker if setup.recipe.on_policy else OfflineTrainerWorker
        self._kinds = dict(zip(pools, (trainer_kind, CriticWorker, EngineWorker, GraderWorker), strict=True))
        self.all = [pool for pool in pools if len(pool)]
        self.learners = [pool for pool in (self.trainer_pool, self.critic_pool) if len(pool)]
        self.placement = placement
        self.trainer_at: Progress | None = None  # Of all the learners. None while they are at no whole step.
        self.engine_is_current = False  # Whether the engines have the trainer's weights.
        self._site, self._setup, self._rows = site, setup, rows
        self._awake: list[Pool[Any]] = []

    def take_devices(self) -> None:
        """At the start, and after the loss of a node."""
        if self._site.reservation.group is None:
            try:
                self._site.reservation.take()
                self._site.shipment.supply(self._site.reservation)
            except BaseException:
                self._site.reservation.release()
                raise

    def start_missing(self) -> None:
        """Start the pools that are not up. A new one holds the base model."""
        missing = [pool for pool in self.all if not pool.is_up]
        try:
            starting = list(map(self._start, missing))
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

    def leave_lost_nodes(self) -> list[str]:
        """If a node has died, stop every pool and give up the devices. Returns the addresses of such nodes."""
        if lost := self._site.reservation.lost_nodes():
            for pool in self.all:
                pool.stop()
            self._site.reservation.release()
        return lost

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

    def _start(self, pool: Pool[Any]) -> list[Any]:
        setup = replace(self._setup, launch_id=uuid4().hex)
        rows = [self._rows] if self._kinds[pool] in (EngineWorker, OfflineTrainerWorker) else []
        return pool.start(self._kinds[pool], setup, *rows, as_ranks=pool in self.learners)


def _sleep(worker: Any) -> None:
    worker.sleep()


def _wake(worker: Any) -> None:
    worker.wake()


@contextmanager
def open_pools(
    inputs: Inputs, earlier: Iterable[Recipe], directory: RunDirectory, stop: Stop, note: Callable[[str], None]
) -> Iterator[Pools]:
    """They have yet to take their devices and start their workers. `earlier` are the recipes of a fork's parents."""
    cluster = cluster_hardware()
    placement = plan_placement(inputs.recipe, cluster)
    with ExitStack() as stack:
        shipment = stack.enter_context(Shipment(directory, partial(cargo_of, inputs, earlier), stop, note))
        reservation = Reservation(bundles_by_node(placement, inputs.recipe.resources, cluster), stop, note)
        stack.callback(reservation.release)
        setup = WorkerSetup(
            inputs.recipe,
            inputs.model,
            inputs.algorithm,
            inputs.reward_code,
            directory.path,
            placement.on_gpu,
            placement.threads,
            reservation.num_nodes == 1,
        )
        rows = ray.put(inputs.train.portable(shipment.folder))  # The workers of a node share its arrays.
        pools = Pools(placement, Site(reservation, shipment, directory.path, stop), setup, rows)
        for pool in pools.all:
            stack.callback(pool.stop)
        yield pools
