"""A run's pools, and how those that hold a model share devices and weights."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import ray

from pawl.components.cargo import cargo_of
from pawl.components.environments.failures import Outcome
from pawl.components.handles import Batch, Progress
from pawl.components.inputs import Inputs
from pawl.components.recipe.data_rules import needs_gpu_graders
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra import weight_sync
from pawl.infra.cluster import cluster_hardware
from pawl.infra.placement import Placement, plan_placement
from pawl.infra.pool import Needs, Pool, Result, Site, Worker
from pawl.infra.reservation import Reservation, bundles_by_node
from pawl.infra.sampler import Sampler
from pawl.infra.shipping import Shipment
from pawl.infra.stop import Stop
from pawl.infra.workers.engine import EngineWorker, Replica, SamplingTrainerWorker
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.rows import OfflineTrainerWorker
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.teacher import TeacherWorker
from pawl.infra.workers.trainer import CriticWorker, TrainerWorker

# Only numbers for Ray, by which every pool fits on one GPU. The bundle has reserved all of it.
_MODELS_GPU_SHARE, _GRADER_GPU_SHARE = 0.75, 0.001

Call = tuple[Pool[Any], Callable[..., Result], tuple[Any, ...]]


class Pools:
    """A pool that the algorithm does not need is empty, and is not among `all`."""

    def __init__(self, placement: Placement, site: Site, setup: WorkerSetup, rows: Any = None) -> None:
        """`rows` is the training set, or a Ray reference to it, for the pool that draws from it."""
        recipe, engine = setup.recipe, setup.recipe.rollout.engine
        model = Needs(round(_MODELS_GPU_SHARE / (3 + len(placement.teachers)), 3) * placement.on_gpu)
        sampling = replace(model, python=None if engine.is_external else engine.python)  # Theirs is for a child.
        # Each round that is ahead may be with the graders, and the flow needs them too.
        threads = recipe.rollout.max_age + 2 if recipe.rollout.max_age else 1
        grading = Needs(_GRADER_GPU_SHARE * (placement.on_gpu and needs_gpu_graders(recipe)), threads=threads)
        self.trainer_pool: Pool[TrainerWorker] = Pool("trainer", site, placement.trainers, model)
        self.critic_pool: Pool[TrainerWorker] = Pool("critic", site, placement.critics, model)
        self.engine_pool: Pool[Any] = Pool("engine", site, placement.engines, sampling, engine.timeout)
        self.graders: Pool[GraderWorker] = Pool("grader", site, placement.graders, grading)
        self.teachers = {
            x: Pool[TeacherWorker](f"teacher{x}", site, own, model) for x, own in placement.teachers.items()
        }
        pools: tuple[Pool[Any], ...] = (self.trainer_pool, self.critic_pool, self.engine_pool, self.graders)
        trainer_kind: type[TrainerWorker] = TrainerWorker if recipe.on_policy else OfflineTrainerWorker
        if engine.type == "megatron":
            trainer_kind, self.engine_pool = SamplingTrainerWorker, self.trainer_pool
        kinds: list[type] = [trainer_kind, CriticWorker, EngineWorker, GraderWorker]
        self._kinds = dict(zip(pools, kinds, strict=True)) | dict.fromkeys(self.teachers.values(), TeacherWorker)
        self.sampler = Sampler(self.engine_pool, site, recipe.rollout)
        self.all = [pool for pool in self._kinds if len(pool)]
        self.learners = [pool for pool in (self.trainer_pool, self.critic_pool) if len(pool)]
        self.placement = placement
        self.trainer_at: Progress | None = None  # Of all the learners. None while they are at no whole step.
        self.engine_is_current = False  # Whether the engines have the trainer's weights.
        self.site, self._setup, self._rows = site, setup, rows
        self.engine_is_probed = not placement.engines  # Whether they have shown that an update reaches them.
        self._awake: list[Pool[Any]] = []
        self._is_linked = self._is_sending = self._lacks_heads = False

    def take_devices(self) -> None:
        """At the start, and after the loss of a node."""
        if self.site.reservation.group is None:
            try:
                self.site.reservation.take()
                self.site.shipment.supply(self.site.reservation)
            except BaseException:
                self.site.reservation.release()
                raise

    def start_missing(self) -> None:
        """Start the workers that are not up. A new one holds the base model, or no weights yet."""
        missing, engine = [pool for pool in self.all if not pool.is_up], self._setup.recipe.rollout.engine
        if self.trainer_pool in missing or self.engine_pool in missing:
            both_are_new = self.trainer_pool in missing and self.engine_pool.is_empty
            self.engine_is_current = both_are_new and not engine.is_external
            self.engine_is_probed, self._is_linked = not self.placement.engines, False
        # vLLM and SGLang size their caches by the memory that is free as they start, and teachers may each need it all.
        lone = [*[self.engine_pool] * engine.is_external, *self.teachers.values()]
        if self.placement.on_gpu and self.placement.shared and (lone := [pool for pool in lone if pool in missing]):
            for pool in (pool for pool in self.all if pool.is_up and pool is not self.graders):
                pool.call(_sleep)
            for pool in lone:
                self._start_together([pool])
                pool.call(_sleep)
        self._lacks_heads |= self.trainer_pool in missing and self._setup.recipe.algorithm.type == "xtoken"
        self._start_together([pool for pool in missing if not pool.is_up])
        self._awake = [pool for pool in self.all if pool is not self.graders]
        if self._lacks_heads:
            self._lend_heads()
        self.trainers()

    def leave_lost_nodes(self) -> list[str]:
        """If a node has died, stop every pool and give up the devices. Returns the addresses of such nodes."""
        if lost := self.site.reservation.lost_nodes():
            for pool in self.all:
                pool.stop()
            self.site.reservation.release()
        return lost

    def stop_lost(self) -> list[str]:
        """Stop the pools that have lost a worker, as ranks cannot go on without each other. Returns their names.

        Replicas of the engine can, unless the loss came while weights were on their way.
        """
        lost = {pool: ranks for pool in self.all if (ranks := pool.lost_ranks())}
        for pool, ranks in lost.items():
            pool.stop(ranks if self._kinds[pool] is EngineWorker else None)
        if lost and self._is_sending:
            self.engine_pool.stop()
            if self.placement.on_gpu and self._is_linked:  # NCCL waits for the dead, where gloo gives up.
                self.trainer_pool.stop()
        self._is_sending &= not lost
        return [pool.name for pool in lost]

    def stop_sampling(self) -> None:
        """A trainer that samples may be left waiting for its other ranks, so it goes too."""
        if self.engine_pool is not self.trainer_pool or self.sampler.is_busy:
            self.engine_pool.stop()
        self.graders.stop()
        self.sampler.abandon()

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

    def engines(self) -> Pool[Any]:
        return self.holding(self.engine_pool)

    def on_learners(self, method: Callable[..., Result], *args: Any) -> list[list[Result]]:
        """The same call on the trainer and the critic."""
        return list(self.together([(pool, method, args) for pool in self.learners]))

    def together(self, calls: Sequence[Call[Result]]) -> Iterator[list[Result]]:
        """Each call's results by rank, as it ends. The pools work at once or, if they share devices, in turns."""
        if self.placement.shared:
            yield from (self.holding(pool).call(method, *args) for pool, method, args in calls)
            return
        begun = [[pool.submit(rank, method, *args) for rank in range(len(pool))] for pool, method, args in calls]
        yield from (pool.wait(references, method) for (pool, method, _), references in zip(calls, begun, strict=True))

    def grade(self, entry: str, batch: Batch) -> list[Outcome]:
        return [outcome for share in self.graders.call(GraderWorker.score, entry, batch) for outcome in share]

    def send_weights(self, version: int) -> None:
        with self.sampler.paused():
            engines, self._is_sending = self.engines(), True
            if self.placement.engines:
                weight_sync.send_buckets(self.trainer_pool, engines, self._link_engines())
            engines.call(Replica.commit_weights, version)
            self.engine_is_current, self._is_sending = True, False

    def _lend_heads(self) -> None:
        """Ray takes them from the teachers to the trainer's ranks, and the driver never holds one."""
        for index, pool in self.teachers.items():
            head, *others = [self.holding(pool).submit(rank, TeacherWorker.head) for rank in range(len(pool))]
            pool.wait([pool.submit(0, _arrived, head), *others], TeacherWorker.head)
            self.trainers().call(TrainerWorker.borrow_head, index, head)
        self._lacks_heads = False

    def _link_engines(self) -> int | None:
        """Returns the replica that needs no link, as it is on the device of the trainer's first rank."""
        if self._setup.recipe.rollout.engine.weight_transport == "files":
            return None
        source, bundles = self.placement.trainers[0], self.placement.engines
        others = [replica for replica, bundle in enumerate(bundles) if bundle != source]
        if others and not self._is_linked:
            self._is_linked = True
            weight_sync.link(self.trainer_pool, self.engine_pool, others, self._setup.single_node)
        return bundles.index(source) if source in bundles else None

    def _start_together(self, pools: list[Pool[Any]]) -> None:
        """If one fails, those that were up before stay up."""
        new = {pool: pool.missing_ranks for pool in pools}
        try:
            starting = list(map(self._start, pools))
            for pool, references in zip(pools, starting, strict=True):
                pool.wait(references, self._kinds[pool], may_hang=False)
        except BaseException:
            for pool, ranks in new.items():
                pool.stop(ranks)
            raise

    def _start(self, pool: Pool[Any]) -> list[Any]:
        kind, setup = self._kinds[pool], replace(self._setup, launch_id=uuid4().hex)
        if (
            kind is EngineWorker
            and self.placement.on_gpu
            and (width := setup.recipe.rollout.engine.tensor_parallel) > 1
        ):
            bundles = [first + offset for first in self.placement.engines for offset in range(width)]
            setup = replace(setup, engine_gpus=self.site.reservation.gpu_ids(bundles))
        if kind is TeacherWorker:
            index = next(index for index, teacher in self.teachers.items() if teacher is pool)
            return pool.start(kind, setup, index, as_ranks=setup.recipe.teachers[index].shard)
        rows = [self._rows] if issubclass(kind, Replica | OfflineTrainerWorker) else []
        return pool.start(kind, setup, *rows, as_ranks=pool in self.learners)


def _arrived(worker: Any, value: object) -> None:
    """Ray makes this call only once the value exists."""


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
    placement = plan_placement(inputs.recipe, cluster, inputs.algorithm.teacher_hosts)
    with ExitStack() as stack:
        shipment = stack.enter_context(Shipment(directory, partial(cargo_of, inputs, earlier), stop, note))
        reservation = Reservation(bundles_by_node(placement, inputs.recipe.resources, cluster), stop, note)
        stack.callback(reservation.release)
        setup = WorkerSetup(
            inputs.recipe,
            inputs.model,
            inputs.algorithm,
            inputs.reward_code,
            inputs.episode_code,
            directory.path,
            placement.on_gpu,
            placement.threads,
            reservation.num_nodes == 1,
        )
        rows = ray.put(inputs.train.portable(shipment.folder))  # The workers of a node share its arrays.
        pools = Pools(placement, Site(reservation, shipment, directory.path, stop), setup, rows)
        stack.callback(pools.sampler.abandon)
        for pool in pools.all:
            stack.callback(pool.stop)
        yield pools
