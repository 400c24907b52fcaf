"""The run: take the devices once, replay what the journal holds, then one step flow for each step."""

import gc

from pawl.components.handles import Progress, RunHandle
from pawl.flows.offline_step import offline_step
from pawl.flows.on_policy_step import on_policy_step
from pawl.flows.run_flow import run_flow
from pawl.infra.recovery import persevere
from pawl.infra.session import Session
from pawl.tasks.checkpoint import checkpoint
from pawl.tasks.export import export
from pawl.tasks.pack import pack
from pawl.tasks.report import report
from pawl.tasks.restore import restore
from pawl.tasks.sync_weights import sync_weights
from pawl.tasks.train import train
from pawl.tasks.validate import validate, validate_loss

# Prefect draws a flow run's children in one graph, which gets slow and above 10,000 nodes fails.
CHAPTER_STEPS = 100


@run_flow("training-run")
def training_run(run: RunHandle) -> None:
    session = Session.of(run)
    with session.devices():
        persevere(session, lambda: _from_the_newest_sound_state(run))


def _from_the_newest_sound_state(run: RunHandle) -> None:
    session, progress = Session.of(run), restore(run)
    for batch in session.batches_to_replay(progress):
        progress = checkpoint(run, train(run, pack(run, batch)))
        session.tell(f"Replayed step {progress.step}.")
    session.meter.restart()
    if session.validates(0):
        first = validate(run, sync_weights(run, progress)) if session.recipe.on_policy else validate_loss(run, progress)
        report(run, progress, None, first)
    while progress.step < session.total_steps:
        last = min((progress.step // CHAPTER_STEPS + 1) * CHAPTER_STEPS, session.total_steps)
        progress = (_chapter if session.total_steps > CHAPTER_STEPS else _steps)(run, progress, last)
        gc.collect()  # Prefect's records of past steps are cycles, and Python seldom looks for old ones.
    export(run, progress)


def _steps(run: RunHandle, progress: Progress, last: int) -> Progress:
    session = Session.of(run)
    step_flow = on_policy_step if session.recipe.on_policy else offline_step
    while progress.step < last:
        session.watch.before_step(session.saver.longest_seconds)
        progress = step_flow(run, progress.step + 1, progress)
    return progress


_chapter = run_flow("steps", "steps-to-{last}")(_steps)
