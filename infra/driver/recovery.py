"""What a run does when a stage fails: continue with new workers, save and stop, or give up."""

import contextlib
from collections.abc import Callable

from prefect.exceptions import Abort

from pawl.components.core.handles import Progress
from pawl.components.errors import CannotLearnError, DamagedError, OutOfMemoryError, PawlError, WorkerLostError
from pawl.components.runs.verification import arithmetic
from pawl.components.storage.recovery import repair
from pawl.infra.driver.context import RunContext
from pawl.infra.driver.reporter import Reporter
from pawl.infra.driver.session import Workers
from pawl.infra.pools.run_pools import Pools
from pawl.infra.services.flow_runs import is_outage
from pawl.infra.workers.engine import Replica
from pawl.infra.workers.trainer import TrainerWorker


def run_with_recovery(context: RunContext, workers: Workers, reporter: Reporter, attempt: Callable[[], None]) -> None:
    """Call `attempt` again after each transient failure, until it succeeds. It must begin with `restore_workers`."""
    failures, furthest = 0, reporter.last_finished_step
    while True:
        try:
            return attempt()
        except (Exception, Abort) as error:
            reporter.flow_runs.notice_cancel(error)
            if context.stop.reason or isinstance(error, CannotLearnError):
                workers.pools.stop_sampling()
                if context.recipe.mode == "train":
                    _save_before_stopping(workers, reporter)
                if not isinstance(error, CannotLearnError):  # That verdict is given once, so no stop may hide it.
                    context.stop.check()
                raise
            cause = _handle_failure(workers.pools, error)
            if cause is None:
                raise
            failures = 1 if reporter.last_finished_step > furthest else failures + 1
            furthest = max(furthest, reporter.last_finished_step)
            if failures > (limit := context.recipe.resources.max_restarts):
                raise PawlError(
                    f"Gave up after {limit} restarts without a finished step (resources.max_restarts). "
                    f"The same command continues the run. The last failure: {error}"
                ) from error
            reporter.notify(f"{cause}. Recovering ({failures} of {limit}).")
            reporter.flow_runs.wait_for_server()


def restore_workers(context: RunContext, workers: Workers, reporter: Reporter) -> Progress:
    """Start the missing workers, load a new trainer from the newest sound checkpoint, and return where to continue."""
    pools = workers.pools
    pools.sampler.reset()
    workers.async_rollouts.reset()
    if pools.learners_at is None:
        for learner in pools.learners:  # The trainer and the critic share a checkpoint, so they reload it together.
            learner.stop()
    is_cold_start, needs_loading = all(pool.is_empty for pool in pools.all), not pools.trainer.is_up
    with context.stop.interrupting():
        pools.take_devices()
        for pool in pools.all:
            pool.wait_until_gone()
        if needs_loading:
            start = repair(context.directory, reporter.notify).checkpoint
            reporter.reload()
        pools.start_missing()
        if is_cold_start and not pools.colocation.ran_out_of_memory:
            pools.colocation.stay_resident_if_possible(pools.trainer, context.inputs)
            _describe_workers(pools, reporter.notify)
        if needs_loading:
            if start.step:
                reporter.notify(f"Continuing from the checkpoint of step {start.step}.")
            _load_learners(context, workers, start)
    at = pools.weights.trainer_at
    assert at is not None
    # A step that was trained but not reported is entered again. Its `train` task will find nothing left to do.
    if at.step > max(reporter.last_finished_step, 0) and (unreported := context.journal.trained(at.step)):
        return Progress(at.step - 1, min(unreported.trained.batch.group_ids))
    return at


def _load_learners(context: RunContext, workers: Workers, start: Progress) -> None:
    """Load a checkpoint into the new trainer and critic, and record what `pawl verify` must know about them."""
    pools, directory = workers.pools, context.directory
    if start.step:
        pools.call_learners(TrainerWorker.load, directory.checkpoints.path(start.step))
    pools.weights.mark_trained(start, weights_changed=start.step > 0)
    workers.checkpointer.mark_loaded(start.step)
    current = pools.trainer.call_first(arithmetic.of_worker, pools.placement.on_gpu)
    current |= arithmetic.of_layout(context.recipe, sum(map(len, pools.learners)))
    arithmetic.record(directory, current, start.step)
    if not start.step and directory.read_state().saves_step_0:
        workers.checkpointer.begin(start, force=True)


def _handle_failure(pools: Pools, error: BaseException) -> str | None:
    """Stop the pools that a transient failure has affected, and describe the failure. Return None for other errors."""
    if isinstance(error, DamagedError):
        pools.stop_all()
        return str(error)
    if is_outage(error):
        return "The Prefect server does not answer"
    if isinstance(error, OutOfMemoryError) and pools.colocation.fall_back_to_turns():
        pools.stop_all()
        return "Memory ran out, so the models will take turns on their GPUs"
    if isinstance(error, PawlError) and not isinstance(error, WorkerLostError):
        return None
    # A death can surface as any error at all, in the workers that were talking to the dead one.
    if lost := pools.leave_lost_nodes():
        return f"Lost node {' and '.join(lost)}"
    if lost := pools.stop_lost():
        return f"Lost a worker of the {' and the '.join(lost)} pool"
    return "A worker died as it started" if isinstance(error, WorkerLostError) else None


def _save_before_stopping(workers: Workers, reporter: Reporter) -> None:
    """Save a checkpoint if possible. The journal has every step, so this only spares the next start a replay."""
    if progress := workers.pools.learners_at:
        with contextlib.suppress(WorkerLostError):  # A scheduler may have sent its signal to every process.
            workers.checkpointer.save_now(progress, reporter.last_finished_step)
            if progress.step:
                reporter.notify(f"Saved the checkpoint of step {progress.step}.")


def _describe_workers(pools: Pools, notify: Callable[[str], None]) -> None:
    info = pools.trainer.call_first(TrainerWorker.describe)
    names: dict[object, str] = {pools.trainer: "trainer and engine"} if pools.placement.trainer_samples else {}
    counts = ", ".join(f"{len(pool)} {names.get(pool, pool.name)}" for pool in pools.all)
    notify(f"Workers: {counts}, on {info.device} in {info.precision}.")
    notes = list(info.notes)
    if pools.colocation.takes_turns:
        notes.append("The models may not fit on their GPUs together, so they take turns.")
    if len(pools.engine):
        notes += pools.engine.call_first(Replica.engine_notes)
    for critic in pools.critic.call(TrainerWorker.describe)[:1]:
        notes += critic.notes
    for note in dict.fromkeys(notes):
        notify(note)
