"""Write the trainer's state into the run directory: a snapshot to continue from, or the finished model."""

from pawl.components.errors import PawlError
from pawl.components.handles import Progress, RunHandle, TrainedStep
from pawl.components.storage.files import replacing_folder
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def checkpoint(run: RunHandle, trained: TrainedStep) -> Progress:
    """Takes a snapshot if one is due. Between snapshots the journal holds the step."""
    session, progress = Session.of(run), trained.progress
    with session.meter.stage("checkpoint", session.pools.trainer_pool):
        if session.saves(progress.step):
            with session.directory.checkpoints.writing(progress) as folder:
                session.pools.trainers().call(TrainerWorker.save, folder)
    return Progress(progress.step, progress.cursor)


@stage
def export(run: RunHandle, progress: Progress) -> str:
    session = Session.of(run)
    if not any(line.get("train/updates") for line in session.directory.metrics.read()):
        raise PawlError("No update was applied, because every gradient was non-finite. There is no model to export.")
    session.directory.prune(session.recipe.checkpoint.keep)
    with replacing_folder(session.directory.model_folder) as folder:
        session.pools.trainers().call(TrainerWorker.export, folder)
    session.directory.update_state(exported_step=progress.step)
    return str(session.directory.model_folder)
