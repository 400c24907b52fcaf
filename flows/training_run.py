"""The flow of a whole run: start the workers, replay the journal, take the remaining steps and export the model."""

import gc

from pawl.components.core.handles import Progress, RunHandle
from pawl.flows.offline_step import offline_step
from pawl.flows.on_policy_step import on_policy_step
from pawl.flows.run_flow import run_flow
from pawl.infra.driver.recovery import run_with_recovery
from pawl.infra.driver.session import Session
from pawl.tasks.lifecycle import checkpoint, export, report, restore
from pawl.tasks.sampling import sync_weights
from pawl.tasks.training import pack, train
from pawl.tasks.validation import validate, validate_loss

# Prefect draws all the children of a flow run in one graph, which gets slow, and fails above 10,000 nodes.
STEPS_PER_SUBFLOW = 100


@run_flow("training-run")
def training_run(run: RunHandle) -> None:
    context, workers, reporter = Session.of(run)
    with reporter.activities.shown(reporter.last_finished_step), workers.opened(context, reporter.notify):
        run_with_recovery(context, workers, reporter, lambda: _attempt(run))


def _attempt(run: RunHandle) -> None:
    """Run to the end. A first start, a resumed run and the recovery from a dead worker all take this one path."""
    context, _, reporter = Session.of(run)
    progress = restore(run)
    for batch in context.batches_to_replay(progress.step, reporter.last_finished_step):
        progress = checkpoint(run, train(run, pack(run, batch)))
        reporter.notify(f"Replayed step {progress.step}.")
    reporter.timer.restart()

    if context.validates(0) and reporter.last_finished_step < 0:
        first = validate(run, sync_weights(run, progress)) if context.recipe.on_policy else validate_loss(run, progress)
        report(run, progress, None, first)
    take_steps = _steps_subflow if context.total_steps > STEPS_PER_SUBFLOW else _steps
    while progress.step < context.total_steps and not reporter.stop_reason:
        last = min((progress.step // STEPS_PER_SUBFLOW + 1) * STEPS_PER_SUBFLOW, context.total_steps)
        progress = take_steps(run, progress, last)
        gc.collect()  # Prefect's records of past steps form reference cycles, which Python seldom collects.
    export(run, progress)


def _steps(run: RunHandle, progress: Progress, last: int) -> Progress:
    context, workers, reporter = Session.of(run)
    step_flow = on_policy_step if context.recipe.on_policy else offline_step
    while progress.step < last and not reporter.stop_reason:
        reporter.health.check_before_step(workers.checkpointer.longest_save_seconds)
        progress = step_flow(run, progress.step + 1, progress)
    return progress


_steps_subflow = run_flow("steps", "steps-to-{last}")(_steps)
