"""Checkpoints of the trainer. Each appears in the run directory only once all its files are written."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pawl.components.core import files, locks
from pawl.components.core.handles import Progress
from pawl.components.errors import DamagedError
from pawl.components.storage.formats import ListedFile, Manifest, decode_manifest, encode_manifest
from pawl.components.storage.logs import file_error

Writer = Callable[[Path], Sequence[Path]]  # Fills a folder with one rank's files, and returns them.
_MANIFEST = "manifest.json"


class Checkpoints:
    """A run's `checkpoints/` folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / files.step_name(step)

    def steps(self) -> list[int]:
        """Return the steps of all checkpoints, including damaged ones."""
        return files.steps_in(self.folder)

    def write_part(self, progress: Progress, write: Writer, rank: int = 0, size: int = 1) -> None:
        """Write one rank's files and hash them. The last rank to finish puts the checkpoint in place."""
        partial = files.partial_path(self.path(progress.step))
        partial.mkdir(parents=True, exist_ok=True)
        listed = {}
        for path in write(partial):
            files.sync(path)
            listed[str(path.relative_to(partial))] = ListedFile(path.stat().st_size, files.hash_file(path))
        with locks.lock(self.folder / ".commit.lock"):
            files.write_record(partial / f".part-{rank}", encode_manifest(Manifest(progress, listed)))
            parts = sorted(partial.glob(".part-*"))
            if len(parts) == size:
                listed = {name: file for part in parts for name, file in _read_manifest(part).files.items()}
                for part in parts:
                    part.unlink()
                files.write_record(partial / _MANIFEST, encode_manifest(Manifest(progress, listed)))
                shutil.rmtree(self.path(progress.step), ignore_errors=True)
                partial.rename(self.path(progress.step))
                files.sync(self.folder)

    def remove_unfinished(self) -> None:
        """Delete half-written checkpoints. Call this only while no rank is writing."""
        for abandoned in self.folder.glob(".*.partial"):
            shutil.rmtree(abandoned, ignore_errors=True)

    def manifest(self, step: int) -> Manifest:
        return _read_manifest(self.path(step) / _MANIFEST)

    def written_files(self, step: int) -> set[Path]:
        """Return the files that Pawl wrote into a checkpoint's folder."""
        return {self.path(step) / name for name in (_MANIFEST, *self.manifest(step).files)}

    def complete(self) -> list[int]:
        """Return the steps whose files all exist at their full size. Unlike `find_error`, this hashes no file."""
        return [step for step in self.steps() if self._is_complete(step)]

    def find_error(self, step: int) -> str | None:
        """Check a checkpoint's files against their hashes, and describe the first that is missing or damaged."""
        try:
            listed = self.manifest(step).files
        except DamagedError as error:
            return str(error)
        with ThreadPoolExecutor() as threads:
            errors = threads.map(lambda name: file_error(self.path(step) / name, listed[name].sha256), listed)
            return next(filter(None, errors), None)

    def _is_complete(self, step: int) -> bool:
        try:
            listed = self.manifest(step).files
            return all((self.path(step) / name).stat().st_size == file.size for name, file in listed.items())
        except (DamagedError, FileNotFoundError):
            return False


def _read_manifest(path: Path) -> Manifest:
    if (stored := files.read_record(path)) is None:
        raise DamagedError(f"{path} is missing")
    return decode_manifest(stored)
