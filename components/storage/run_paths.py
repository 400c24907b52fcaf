"""Recognising the paths that name a run or one of its checkpoints."""

import os
from pathlib import Path

from pawl.components.storage.run_directory import RunDirectory


def find_run(path: Path) -> tuple[RunDirectory, int | None] | None:
    """Return the run that a path names and, if it names a checkpoint, the step. Return None for other paths."""
    path = Path(os.path.normpath(path.absolute()))
    if RunDirectory(path).lineage_file.is_file():
        return RunDirectory(path), None
    directory, number = RunDirectory(path.parent.parent), path.name.removeprefix("step-")
    is_checkpoint = path.parent == directory.checkpoints.folder and number.isdigit()
    return (directory, int(number)) if is_checkpoint and directory.lineage_file.is_file() else None
