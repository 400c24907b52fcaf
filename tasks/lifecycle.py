"""The tasks that start a run and store its results: `restore`, `checkpoint`, `report` and `export`."""

import filecmp
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pawl.components.config.lora import exports_model
from pawl.components.core import files
from pawl.components.core.handles import Listener, Metrics, Progress, RunHandle, TrainedStep, WarningNote
from pawl.components.errors import PawlError
from pawl.components.metrics.summary import Summary
from pawl.components.models.files import model_digest
from pawl.components.runs.early_stopping import has_update
from pawl.components.runs.retention import prune_rollouts
from pawl.components.runs.validations import record_basis
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import FinalModel
from pawl.infra.driver.recovery import restore_workers
from pawl.infra.driver.session import Session
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def restore(run: RunHandle) -> Progress:
    """Start the workers, at the beginning or after a failure, and load the newest sound checkpoint if needed."""
    Session.of(run).reporter.activities.begin("restore")
    return restore_workers(*Session.of(run))


@stage
def checkpoint(run: RunHandle, trained: TrainedStep) -> Progress:
    """Begin saving a checkpoint if one is due. Between checkpoints, the journal holds the steps."""
    context, workers, reporter = Session.of(run)
    progress = trained.progress
    with reporter.timer.stage("checkpoint", workers.pools.trainer):
        workers.checkpointer.check()
        if context.saves(progress.step) or progress.step == reporter.best_step:  # A replay knows the best step.
            workers.checkpointer.begin(progress)
    return Progress(progress.step, progress.cursor)  # Prefect's graph draws an edge only for a new object.


@stage
def report(run: RunHandle, progress: Progress, trained: TrainedStep | None, validation: Metrics) -> None:
    """Finish a step: write its rollouts and metrics, and prune old files. `trained` is None for step 0."""
    context, workers, reporter = Session.of(run)
    recipe, step, summary, metrics = context.recipe, progress.step, Summary({}), dict(validation)
    if trained is not None:
        if recipe.on_policy:
            summary = workers.pools.grader.call_first(GraderWorker.summarise, trained.batch, held_out=False)
        metrics |= summary.metrics | trained.metrics  # The latter win: dynamic sampling saw more than the batch holds.
    timings, peak_memory = reporter.timer.take()
    metrics |= timings | workers.pools.sampler.take_metrics() | workers.prompt_draws.metrics(step)
    if validation:
        record_basis(context.directory, context.inputs, step)
    reporter.finish_step(step, metrics, peak_memory, summary)

    if step == reporter.best_step:
        workers.checkpointer.begin(progress)
    workers.checkpointer.prune(step)
    if recipe.rollout.max_age:
        workers.async_rollouts.forget_before(progress.cursor)
    if keep := recipe.logging.keep_rollouts:
        prune_rollouts(context.directory, keep, step)
    reporter.push_to_mirror()


@stage
def export(run: RunHandle, progress: Progress) -> None:
    """Finish a run: wait for its last checkpoint, and write the model."""
    context, workers, reporter = Session.of(run)
    directory, pools = context.directory, workers.pools
    reporter.activities.begin("export")
    if reporter.stop_reason:
        reporter.notify(WarningNote(f"Stopping early, at step {progress.step}: {reporter.stop_reason}."))
        if context.recipe.rollout.max_age:
            pools.stop_sampling()
    if context.recipe.mode == "train":
        workers.checkpointer.save_now(progress, progress.step)
    if context.recipe.mode == "train" and not directory.read_state().is_trial:
        if not any(map(has_update, directory.metrics.read())):
            raise PawlError(
                "The policy had no update: its gradients were not finite, its samples were all left out, or the "
                "critic was still warming up. There is no model to export."
            )
        trainer = pools.awake(pools.trainer)
        if context.recipe.model.lora:
            with _replacing(directory, directory.adapter_folder, reporter.notify) as folder:
                trainer.call(TrainerWorker.export_adapter, folder)
        if exports_model(context.recipe.model.lora):
            with _replacing(directory, directory.model_folder, reporter.notify) as folder:
                trainer.call(TrainerWorker.export, folder)
            directory.update_lineage(final_model=FinalModel(progress.step, model_digest(directory.model_folder)))
        else:
            directory.update_lineage(final_model=None)
            with _replacing(directory, directory.model_folder, reporter.notify):  # An earlier end's model is stale.
                pass
            directory.model_folder.rmdir()
    directory.checksums.record([directory.metrics.path])
    directory.update_state(finished=progress, stop_reason=reporter.stop_reason)


@contextmanager
def _replacing(directory: RunDirectory, target: Path, notify: Listener) -> Iterator[Path]:
    """Yield a new folder that then replaces `target`. Files that the user added or changed there are moved aside."""
    with files.replacing_folder(target) as folder:
        yield folder

        def is_from_pawl(path: Path) -> bool:
            new = folder / path.relative_to(target)  # An export that died before recording hashes left equal files.
            return directory.checksums.has_recorded(path) or (new.is_file() and filecmp.cmp(path, new, shallow=False))

        directory.checksums.forget(files.files_in(target))
        if kept := directory.keep_foreign_files(target, is_from_pawl):
            notify(f"{target} held files that Pawl did not write, or that were changed. They are now in {kept}.")
    directory.checksums.record(files.files_in(target))
