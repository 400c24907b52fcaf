"""One step of every algorithm that trains on a fixed dataset, such as SFT, DPO and reward modelling."""

from pawl.components.core.handles import Progress, RunHandle
from pawl.flows.run_flow import run_flow
from pawl.infra.driver.session import Session
from pawl.tasks.lifecycle import checkpoint, report
from pawl.tasks.training import load, logprob, pack, train
from pawl.tasks.validation import validate_loss


@run_flow("offline-step", "step-{step}")
def offline_step(run: RunHandle, step: int, progress: Progress) -> Progress:
    context = Session.of(run).context

    record = context.journal.trained(step)  # A step that was trained before a restart keeps its batch.
    batch = record.trained.batch if record else logprob(run, load(run, progress))
    trained = train(run, pack(run, batch))
    progress = checkpoint(run, trained)

    validation = validate_loss(run, progress) if context.validates(step) else {}
    report(run, progress, trained, validation)
    return progress
