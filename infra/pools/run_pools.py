"""All the pools of a run: starting them, calling them, and stopping those that have lost a worker."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

import ray

from pawl.components.config.derived import needs_gpu_graders
from pawl.components.config.schema import Recipe
from pawl.components.core.handles import Batch, Progress
from pawl.components.engines import engine_spec
from pawl.components.rewards.failures import GradingCounts
from pawl.components.runs.file_bundles import file_bundles_of
from pawl.components.runs.inputs import Inputs
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.cluster.file_staging import FileStager
from pawl.infra.cluster.placement import Placement, plan_placement
from pawl.infra.cluster.ray_cluster import cluster_hardware
from pawl.infra.cluster.reservation import Reservation
from pawl.infra.pools.colocation import Colocation
from pawl.infra.pools.pool import Pool, PoolContext, Result, Worker
from pawl.infra.pools.sampler import Sampler
from pawl.infra.pools.weight_sync import WeightSync
from pawl.infra.process.stop import Stop
from pawl.infra.workers.engine import EngineWorker, Replica, SamplingTrainerWorker
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.setup import WorkerSetup
from pawl.infra.workers.teacher import TeacherWorker
from pawl.infra.workers.trainer import CriticWorker, OfflineTrainerWorker, TrainerWorker

# These fractions only make Ray's scheduler fit every pool on one GPU. They limit nothing: the bundle has all of it.
_MODELS_GPU_FRACTION, _GRADER_GPU_FRACTION = 0.75, 0.001

Call = tuple[Pool[Any], Callable[..., Result], tuple[Any, ...]]


class Pools:
    """The trainer, critic, engine, grader and teacher pools. A pool that is not needed has size 0 and is not in `all`.

    If the engine runs in the trainer's processes, `engine` is `trainer`. `learners` are the trainer and the critic.
    """

    def __init__(self, placement: Placement, context: PoolContext, setup: WorkerSetup, rows: Any = None) -> None:
        """`rows` is the training set, or a Ray reference to it, for the pool that draws from it."""
        self.placement, self.context, self._setup, self._rows = placement, context, setup, rows
        recipe, engine = setup.recipe, setup.recipe.rollout.engine
        gpus = round(_MODELS_GPU_FRACTION / (3 + len(placement.teachers)), 3) if placement.on_gpu else 0
        self.trainer = Pool[TrainerWorker]("trainer", context, placement.trainers, num_gpus=gpus)
        self.critic = Pool[TrainerWorker]("critic", context, placement.critics, num_gpus=gpus)
        self.teachers: dict[int, Pool[TeacherWorker]] = {
            index: Pool(f"teacher{index}", context, own, num_gpus=gpus) for index, own in placement.teachers.items()
        }
        # The graders may be working on every asynchronous round at once, and must still answer the flow.
        threads = recipe.rollout.max_age + 2 if recipe.rollout.max_age else 1
        grader_gpus = _GRADER_GPU_FRACTION if placement.on_gpu and needs_gpu_graders(recipe) else 0
        self.grader = Pool[GraderWorker](
            "grader", context, placement.graders, num_gpus=grader_gpus, max_concurrency=threads
        )
        self._kinds: dict[Pool[Any], type] = {self.trainer: TrainerWorker if recipe.on_policy else OfflineTrainerWorker}
        self._kinds[self.critic] = CriticWorker
        self.engine: Pool[Any] = self.trainer
        if not placement.trainer_samples:
            # An external engine uses `engine.python` for its child process, not for the worker.
            runtime = {"py_executable": engine.python} if engine.python and not engine_spec(recipe).external else None
            self.engine = Pool("engine", context, placement.engines, engine.timeout, num_gpus=gpus, runtime_env=runtime)
        self._kinds[self.engine] = SamplingTrainerWorker if placement.trainer_samples else EngineWorker
        self._kinds |= {self.grader: GraderWorker} | dict.fromkeys(self.teachers.values(), TeacherWorker)
        self.all = [pool for pool in self._kinds if len(pool)]
        self.learners = [pool for pool in (self.trainer, self.critic) if len(pool)]
        self.sampler = Sampler(self.engine, context, recipe.rollout)
        self.colocation = Colocation(placement)
        self.weights = WeightSync(self.trainer, self.engine, self.sampler, self.colocation, placement, setup)

    @property
    def learners_at(self) -> Progress | None:
        """The step whose weights the learners hold, or None if one is missing a worker or is between two steps."""
        return self.weights.trainer_at if all(pool.is_up for pool in self.learners) else None

    def take_devices(self) -> None:
        """Reserve devices and copy files to their nodes. This is needed at the start and after the loss of a node."""
        if self.context.reservation.group is None:
            try:
                self.context.reservation.take()
                self.context.stager.supply(self.context.reservation)
            except BaseException:
                self.context.reservation.release()
                raise

    def start_missing(self) -> None:
        """Start the workers that are not up. A new worker holds the base model, or no weights yet."""
        missing, recipe = [pool for pool in self.all if not pool.is_up], self._setup.recipe
        self.weights.mark_lost(missing)
        # Some pools must start alone on their GPUs: vLLM and SGLang size their caches by the memory that is free at
        # that moment, and a teacher may need all of it.
        external = [self.engine] if engine_spec(recipe).is_external else []
        alone = [pool for pool in (*external, *self.teachers.values()) if pool in missing]
        needs_room = alone or (self.colocation.takes_turns and any(pool is not self.grader for pool in missing))
        if self.placement.shares_gpus and needs_room:
            self.colocation.put_to_sleep(self.all)
            for pool in alone:
                self._start_together([pool])
                self.colocation.put_to_sleep([pool])
        self._start_together([pool for pool in missing if not pool.is_up])
        if self.trainer in missing and recipe.algorithm.spec.needs_teacher_heads:
            self._send_teacher_heads()

    def stop_all(self) -> None:
        for pool in self.all:
            pool.stop()

    def leave_lost_nodes(self) -> list[str]:
        """If nodes have died, stop every pool, release the devices and return the addresses of those nodes."""
        if lost := self.context.reservation.lost_nodes():
            self.stop_all()
            self.context.reservation.release()
        return lost

    def stop_lost(self) -> list[str]:
        """Stop the pools that have lost a worker, and return their names. Only engine replicas outlive their peers."""
        lost = {pool: ranks for pool in self.all if (ranks := pool.lost_ranks())}
        for pool, ranks in lost.items():
            pool.stop(ranks if self._kinds[pool] is EngineWorker else None)
        if lost:
            self.weights.abort_transfer()
        return [pool.name for pool in lost]

    def stop_sampling(self) -> None:
        """Stop sampling and grading. A trainer whose ranks are sampling in lockstep stops too, as they could hang."""
        is_in_lockstep = engine_spec(self._setup.recipe).runs_in_trainer and self.sampler.is_busy
        if is_in_lockstep or not self.placement.trainer_samples:
            self.engine.stop()
        self.grader.stop()
        self.sampler.abandon()

    def awake(self, pool: Pool[Worker]) -> Pool[Worker]:
        """Wake a trainer, critic or teacher pool and return it."""
        self.colocation.wake(pool, "train")
        return pool

    def call_learners(self, method: Callable[..., Result], *args: Any) -> list[list[Result]]:
        """Make the same call on the trainer and the critic, and return the results by pool and rank."""
        return list(self.call_each([(pool, method, args) for pool in self.learners]))

    def call_each(self, calls: Sequence[Call[Result]]) -> Iterator[list[Result]]:
        """Yield each call's results by rank. The pools work concurrently or, if they share devices, one at a time."""
        if self.placement.shared:
            yield from (self.awake(pool).call(method, *args) for pool, method, args in calls)
        else:
            begun = [(pool, pool.submit_all(method, *args), method) for pool, method, args in calls]
            yield from (pool.wait(references, method) for pool, references, method in begun)

    def grade(self, entry: str, batch: Batch) -> list[GradingCounts]:
        return [counts for by_group in self.grader.call(GraderWorker.score, entry, batch) for counts in by_group]

    def _send_teacher_heads(self) -> None:
        """Send each teacher's output layer to the trainer ranks through Ray's object store, bypassing the driver."""
        for index, pool in self.teachers.items():
            head, *others = self.awake(pool).submit_all(TeacherWorker.head)
            pool.wait([pool.submit(0, _await_value, head), *others], TeacherWorker.head)
            self.awake(self.trainer).call(TrainerWorker.load_teacher_head, index, head)

    def _start_together(self, pools: list[Pool[Any]]) -> None:
        """Start the missing workers of these pools concurrently. If one fails, stop the new workers only."""
        new = {pool: pool.missing_ranks for pool in pools}
        try:
            for pool, references in [(pool, self._start(pool)) for pool in pools]:
                pool.wait(references, self._kinds[pool], has_timeout=False)  # Loading a model may take any time.
        except BaseException:
            for pool, ranks in new.items():
                pool.stop(ranks)
            raise
        self.colocation.mark_started(pool for pool in pools if pool is not self.grader)

    def _start(self, pool: Pool[Any]) -> list[Any]:
        kind, setup = self._kinds[pool], replace(self._setup, launch_id=uuid4().hex)
        width = setup.recipe.rollout.engine.tensor_parallel
        if kind is EngineWorker and self.placement.on_gpu and width > 1:
            bundles = [first + offset for first in self.placement.engines for offset in range(width)]
            setup = replace(setup, engine_gpus=self.context.reservation.gpu_ids(bundles))
        if kind is TeacherWorker:
            index = next(index for index, teacher in self.teachers.items() if teacher is pool)
            return pool.start(kind, setup, index, as_ranks=setup.recipe.teachers[index].shard)
        rows = [self._rows] if issubclass(kind, Replica | OfflineTrainerWorker) else []
        return pool.start(kind, setup, *rows, as_ranks=pool in self.learners)


def _await_value(worker: Any, value: object) -> None:
    """Do nothing. Ray makes this call only once `value` exists, so the driver can wait for it without fetching it."""


@contextmanager
def open_pools(
    inputs: Inputs, parents: Iterable[Recipe], directory: RunDirectory, stop: Stop, notify: Callable[[str], None]
) -> Iterator[Pools]:
    """Yield a run's pools, as yet without devices or workers. `parents` are the recipes of a fork's parents."""
    placement = plan_placement(inputs.recipe, cluster_hardware(), inputs.algorithm.teacher_hosts)
    with ExitStack() as stack:
        stager = stack.enter_context(FileStager(directory, partial(file_bundles_of, inputs, parents), stop, notify))
        reservation = Reservation(placement.bundles_by_node, stop, notify)
        stack.callback(reservation.release)
        described = inputs.recipe, inputs.model, inputs.algorithm, inputs.reward_code, inputs.episode_code
        setup = WorkerSetup(*described, directory.path, placement.on_gpu, placement.threads, reservation.num_nodes == 1)
        rows = ray.put(inputs.train.portable(stager.folder))  # The workers of a node share the arrays in it.
        pools = Pools(placement, PoolContext(reservation, stager, directory.path, stop), setup, rows)
        stack.callback(pools.sampler.abandon)
        for pool in pools.all:
            stack.callback(pool.wait_briefly_until_gone)
        stack.callback(pools.stop_all)
        yield pools
