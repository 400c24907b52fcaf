"""The run: start the pools once, then one step flow for each step."""

from prefect import flow

from pawl.components.handles import RunHandle
from pawl.flows.on_policy_step import on_policy_step
from pawl.infra.session import Session
from pawl.tasks.checkpoint import export
from pawl.tasks.report import report
from pawl.tasks.validate import validate


@flow(name="training-run", validate_parameters=False, persist_result=False)
def training_run(run: RunHandle) -> str:
    """Returns the folder of the trained model."""
    session = Session.of(run)
    with session.workers() as progress:
        if session.validates(0):
            report(run, progress, None, validate(run, progress))
        while progress.step < session.total_steps:
            progress = on_policy_step(run, progress.step + 1, progress)
        return export(run, progress)
