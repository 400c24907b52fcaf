"""The one step on a fixed dataset. SFT, DPO and reward modelling differ in the parts that the tasks are given."""

from pawl.components.handles import Progress, RunHandle
from pawl.flows.run_flow import run_flow
from pawl.infra.session import Session
from pawl.tasks.checkpoint import checkpoint
from pawl.tasks.load import load
from pawl.tasks.logprob import logprob
from pawl.tasks.pack import pack
from pawl.tasks.report import report
from pawl.tasks.train import train
from pawl.tasks.validate import validate_loss


@run_flow("offline-step", "step-{step}")
def offline_step(run: RunHandle, step: int, progress: Progress) -> Progress:
    session = Session.of(run)

    replayed = session.journal.trained(step)
    batch = replayed.trained.batch if replayed else logprob(run, load(run, progress))
    trained = train(run, pack(run, batch))
    progress = checkpoint(run, trained)

    validation = validate_loss(run, progress) if session.validates(step) else {}
    report(run, progress, trained, validation)
    return progress
