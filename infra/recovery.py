"""What a run does when a stage fails: go on with new workers, save and stop, or give up."""

import contextlib
from collections.abc import Callable
from typing import TypeVar

from prefect.exceptions import Abort

from pawl.components.errors import CannotLearnError, DamagedError, PawlError, WorkerLostError
from pawl.components.handles import Progress
from pawl.components.storage.recovery import repair
from pawl.infra.flow_runs import is_outage
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker

Result = TypeVar("Result")


def persevere(session: Session, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` until it succeeds. It must begin with `restore`."""
    failures, furthest = 0, session.last_finished_step
    while True:
        try:
            return attempt()
        except (Exception, Abort) as error:
            session.flow_runs.notice_cancel(error)
            if session.stop.reason or isinstance(error, CannotLearnError):
                _save_last(session)
                session.stop.check()
                raise
            cause = _passing_cause(session, error)
            if cause is None:
                raise
            failures = 1 if session.last_finished_step > furthest else failures + 1
            furthest = max(furthest, session.last_finished_step)
            if failures > (limit := session.recipe.resources.max_restarts):
                raise PawlError(
                    f"Gave up after {limit} restarts without a finished step (resources.max_restarts). "
                    f"The same command continues the run. The last failure: {error}"
                ) from error
            session.tell(f"{cause}. Recovering ({failures} of {limit}).")
            session.flow_runs.wait_for_server()


def restore(session: Session) -> Progress:
    """Start the workers that are missing. Returns the step after which the journal takes over."""
    pools, directory = session.pools, session.directory
    pools.sampler.settle()
    session.lookahead.settle()
    if pools.trainer_at is None or not all(pool.is_up for pool in pools.learners):
        for learner in pools.learners:  # They share one checkpoint, so they go back to it together.
            learner.stop()
    is_first, needs_loading = all(pool.is_empty for pool in pools.all), not pools.trainer_pool.is_up
    with session.stop.interrupting():
        pools.take_devices()
        for pool in pools.all:
            if not pool.is_up:
                pool.wait_until_gone()
        if needs_loading:
            pools.trainer_at, start = None, repair(directory, session.tell).checkpoint
            session.last_finished_step = directory.metrics.last_step()
            session.watch.reload()
        pools.start_missing()
        if is_first:
            _describe_workers(session)
        if needs_loading:
            if start.step:
                session.tell(f"Continuing from the checkpoint of step {start.step}.")
                pools.engine_is_current = False
                pools.on_learners(TrainerWorker.load, directory.checkpoints.path(start.step))
            pools.trainer_at, session.saver.newest_step = start, start.step
    at = pools.trainer_at
    assert at is not None
    if at.step > max(session.last_finished_step, 0) and (unreported := session.journal.trained(at.step)):
        return Progress(at.step - 1, min(unreported.trained.batch.group_ids))
    return at


def _passing_cause(session: Session, error: BaseException) -> str | None:
    """What happened, if it need not happen again. Lost pools are stopped, for `restore` to start."""
    if isinstance(error, DamagedError):
        for pool in session.pools.all:
            pool.stop()
        return str(error)
    if is_outage(error):
        return "The Prefect server does not answer"
    if isinstance(error, PawlError) and not isinstance(error, WorkerLostError):
        return None
    # A death also shows as any error at all, in the workers that were talking to the dead one.
    if lost := session.pools.leave_lost_nodes():
        return f"Lost node {' and '.join(lost)}"
    if lost := session.pools.stop_lost():
        return f"Lost a worker of the {' and the '.join(lost)} pool"
    return "A worker died as it started" if isinstance(error, WorkerLostError) else None


def _save_last(session: Session) -> None:
    """The journal has every step, so this only spares the next start a replay."""
    pools = session.pools
    pools.stop_sampling()
    if pools.trainer_at and all(pool.is_up for pool in pools.learners) and session.recipe.mode == "train":
        with contextlib.suppress(WorkerLostError):  # A scheduler may have sent its signal to every process.
            session.saver.begin(pools.trainer_at)
            session.saver.check(wait=True)
            session.saver.prune(session.last_finished_step)
            if pools.trainer_at.step:
                session.tell(f"Saved the checkpoint of step {pools.trainer_at.step}.")


def _describe_workers(session: Session) -> None:
    info = session.pools.trainers().call_first(TrainerWorker.describe)
    counts = ", ".join(f"{len(pool)} {pool.name}" for pool in session.pools.all)
    session.tell(f"Workers: {counts}, on {info.device} in {info.precision}.")
    if info.slow_reason:
        session.tell(f"This model takes a slower path that shares no prefixes, because {info.slow_reason}.")
