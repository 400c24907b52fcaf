"""Snapshots of the trainer, each complete or absent."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pawl.components.errors import DamagedError
from pawl.components.handles import Progress
from pawl.components.storage import files, locks
from pawl.components.storage.checksums import file_fault

Writer = Callable[[Path], Sequence[Path]]  # Fills a folder with one rank's files, and returns them.
_MANIFEST = "manifest.json"


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / files.step_name(step)

    def steps(self) -> list[int]:
        """Of all the checkpoints, sound or not."""
        return files.steps_in(self.folder)

    def write_part(self, progress: Progress, write: Writer, rank: int = 0, size: int = 1) -> None:
        """Write one rank's files and read them back. The last rank to finish puts the checkpoint in place."""
        partial = files.partial_path(self.path(progress.step))
        partial.mkdir(parents=True, exist_ok=True)
        hashes = {}
        for path in write(partial):
            files.sync(path)
            hashes[str(path.relative_to(partial))] = {"size": path.stat().st_size, "sha256": files.hash_file(path)}
        with locks.lock(self.folder / ".commit.lock"):
            files.write_record(partial / f".part-{rank}", hashes)
            parts = sorted(partial.glob(".part-*"))
            if len(parts) == size:
                listed = {name: entry for part in parts for name, entry in (files.read_record(part) or {}).items()}
                for part in parts:
                    part.unlink()
                files.write_record(partial / _MANIFEST, {"progress": progress, "files": listed})
                shutil.rmtree(self.path(progress.step), ignore_errors=True)
                partial.rename(self.path(progress.step))
                files.sync(self.folder)

    def remove_unfinished(self) -> None:
        """Only while nobody is writing."""
        for abandoned in self.folder.glob(".*.partial"):
            shutil.rmtree(abandoned, ignore_errors=True)

    def manifest(self, step: int) -> dict[str, Any]:
        manifest = files.read_record(self.path(step) / _MANIFEST)
        if manifest is None:
            raise DamagedError(f"{self.path(step) / _MANIFEST} is missing")
        return manifest

    def progress(self, step: int) -> Progress:
        return Progress(**self.manifest(step)["progress"]) if step else Progress()

    def complete(self) -> list[int]:
        """The steps whose files are all there at their full size. Unlike `fault`, this reads none of them."""
        return [step for step in self.steps() if self._is_complete(step)]

    def fault(self, step: int) -> str | None:
        try:
            listed = self.manifest(step)["files"]
        except DamagedError as error:
            return str(error)
        with ThreadPoolExecutor() as threads:
            faults = threads.map(lambda name: file_fault(self.path(step) / name, listed[name]["sha256"]), listed)
            return next(filter(None, faults), None)

    def _is_complete(self, step: int) -> bool:
        try:
            listed = self.manifest(step)["files"]
            return all((self.path(step) / name).stat().st_size == entry["size"] for name, entry in listed.items())
        except (DamagedError, FileNotFoundError):
            return False
