"""Begin a snapshot of the trainer, if one is due. Between snapshots the journal holds the steps."""

from pawl.components.handles import Progress, RunHandle, TrainedStep
from pawl.infra.session import Session
from pawl.tasks.stage import stage


@stage
def checkpoint(run: RunHandle, trained: TrainedStep) -> Progress:
    session, progress = Session.of(run), trained.progress
    with session.meter.stage("checkpoint", session.pools.trainer_pool):
        session.saver.check()
        if session.saves(progress.step):
            session.saver.begin(progress)
    return Progress(progress.step, progress.cursor)
