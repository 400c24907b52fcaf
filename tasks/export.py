"""Finish a run: wait for its last checkpoint, and write the model."""

from collections.abc import Callable
from pathlib import Path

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
        session.saver.begin(progress)
        session.saver.check(wait=True)
        session.saver.prune(progress.step)
    if session.recipe.mode == "train" and not directory.state().get("is_trial"):
        if not any(line.get("train/updates") and line["train/global_valid_toks"] for line in directory.metrics.read()):
            raise PawlError(
                "The policy had no update: its gradients were not finite, its samples were all left out, or the "
                "critic was still warming up. There is no model to export."
            )
        if session.recipe.model.lora:
            _write(session, TrainerWorker.export_adapter, directory.adapter_folder)
        _write(session, TrainerWorker.export, model)
        final = {"final_model": {"step": progress.step, "sha256": model_digest(model)}}
        files.write_record(directory.lineage_file, directory.lineage() | final)
    directory.checksums.record([directory.metrics.path])
    directory.update_state(finished=progress)


def _write(session: Session, method: Callable[[TrainerWorker, Path], None], target: Path) -> None:
    checksums = session.directory.checksums
    with files.replacing_folder(target) as folder:
        session.pools.trainers().call(method, folder)
        checksums.forget(files.files_in(target))
    checksums.record(files.files_in(target))
