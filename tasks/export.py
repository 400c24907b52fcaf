"""Finish a run: wait for its last checkpoint, and write the model."""

from pawl.components.errors import PawlError
from pawl.components.handles import Progress, RunHandle
from pawl.components.models.files import model_digest
from pawl.components.storage import files
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def export(run: RunHandle, progress: Progress) -> None:
    session = Session.of(run)
    directory, model = session.directory, session.directory.model_folder
    if session.recipe.mode == "train":
        if not any(line.get("train/updates") for line in directory.metrics.read()):
            raise PawlError(
                "No update was applied, because every gradient was non-finite. There is no model to export."
            )
        session.saver.begin(progress)
        session.saver.check(wait=True)
        session.saver.prune(progress.step)
        with files.replacing_folder(model) as folder:
            session.pools.trainers().call(TrainerWorker.export, folder)
            directory.checksums.forget(files.files_in(model))
        directory.checksums.record(files.files_in(model))
        final = {"final_model": {"step": progress.step, "sha256": model_digest(model)}}
        files.write_record(directory.lineage_file, directory.lineage() | final)
    directory.checksums.record([directory.metrics.path])
    directory.update_state(finished=progress)
