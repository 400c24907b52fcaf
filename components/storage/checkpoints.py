"""Snapshots of the trainer, each complete or absent."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pawl.components.handles import Progress
from pawl.components.storage import files

_MANIFEST = "manifest.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / files.step_name(step)

    @contextmanager
    def writing(self, progress: Progress) -> Iterator[Path]:
        for abandoned in self.folder.glob(".*.partial"):
            shutil.rmtree(abandoned)
        with files.replacing_folder(self.path(progress.step)) as folder:
            yield folder
            files.write_record(folder / _MANIFEST, {"progress": progress, "sizes": _sizes(folder)})

    def complete(self) -> list[Progress]:
        """The checkpoints whose files are all there at their full size, oldest first."""
        found = []
        for step in files.steps_in(self.folder):
            manifest = files.read_record(self.path(step) / _MANIFEST)
            if manifest and manifest["sizes"].items() <= _sizes(self.path(step)).items():
                found.append(Progress(**manifest["progress"]))
        return found

    def keep_newest(self, count: int) -> None:
        for progress in self.complete()[:-count]:
            files.remove_folder(self.path(progress.step))


def _sizes(folder: Path) -> dict[str, int]:
    return {str(path.relative_to(folder)): path.stat().st_size for path in folder.rglob("*") if path.is_file()}
