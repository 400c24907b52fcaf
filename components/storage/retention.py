"""What a run keeps. It is decided from the directory alone, so it holds across restarts."""

from collections.abc import Sequence
from typing import Any

from pawl.components.recipe.schema import CheckpointSettings
from pawl.components.storage import files
from pawl.components.storage.journal import AHEAD
from pawl.components.storage.run_directory import RunDirectory

_IMAGE_SECONDS = 86_400


def best_steps(steps: Sequence[int], lines: Sequence[dict[str, Any]], settings: CheckpointSettings) -> list[int]:
    """The `keep_best` of these steps, best first. A tie goes to the newer, and a step without the metric is out."""
    sign = 1 if settings.higher_is_better else -1
    values = {line["step"]: line.get(settings.metric) for line in lines}
    ranked = sorted(((sign * value, step) for step in steps if (value := values.get(step)) is not None), reverse=True)
    return [step for _, step in ranked[: settings.keep_best]]


def prune_checkpoints(directory: RunDirectory, settings: CheckpointSettings, finished_step: int) -> None:
    """The journal stays back to the recovery point before the newest. A best checkpoint pins none of it."""
    steps = [step for step in directory.checkpoints.complete() if step <= finished_step]
    newest = steps[-settings.keep :]
    kept = {*newest, *best_steps(steps, directory.metrics.read(), settings)}
    if len(steps) > 1:
        directory.journal.forget_through(newest[-2:][0])
        _prune_images(directory)
    for step in set(steps) - kept:
        files.remove_folder(directory.checkpoints.path(step))


def _prune_images(directory: RunDirectory) -> None:
    """An image is stored before the journal refers to it, so one that was used lately stays in any case."""
    if unused := set(directory.images.unused_for(_IMAGE_SECONDS)):
        journal = directory.journal
        unused -= {x for step in (AHEAD, *journal.steps()) for e in journal.entries(step) for x in journal.media(e)}
        for sha256 in unused.intersection(directory.images.unused_for(_IMAGE_SECONDS)):
            directory.images.path(sha256).unlink()


def prune_rollouts(directory: RunDirectory, keep: int, finished_step: int) -> None:
    old = [path for step, path in directory.rollouts_files().items() if step <= finished_step - keep]
    directory.checksums.forget(old)
    for path in old:
        path.unlink()
