"""The layout of a run directory, and the lock that gives it to one process at a time."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from pawl.components.core import files, locks
from pawl.components.errors import DamagedError, InputError, is_disk_full
from pawl.components.images.store import ImageStore
from pawl.components.storage import formats
from pawl.components.storage.checkpoints import Checkpoints
from pawl.components.storage.journal import Journal
from pawl.components.storage.logs import Checksums, MetricsLog
from pawl.components.storage.outputs import require_outside_runs
from pawl.components.storage.pass_rates import PassRateLog
from pawl.components.storage.run_records import Lineage, RunState


class RunDirectory:
    """The files of one run. Creating this object reads and writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.journal = Journal(self.path / "journal")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.checksums = Checksums(self.path / "checksums.jsonl")
        self.images = ImageStore(self.path / "images")
        self.pass_rates = PassRateLog(self.path / "curriculum")
        self.model_folder = self.path / "model"
        self.adapter_folder = self.path / "adapter"
        self.damaged_folder = self.path / "damaged"
        self.kept_folder = self.path / "kept"
        self.lineage_file = self.path / "lineage.json"
        self.recipe_file = self.path / "recipe.yaml"
        self.state_file = self.path / "state.json"
        self.restoring_file = self.path / ".restoring"  # Present while the run is being fetched from its mirror.
        self._lock_file = self.path / ".lock"

    @classmethod
    def existing(cls, path: Path) -> "RunDirectory":
        directory = cls(path)
        if not directory.lineage_file.is_file():
            raise InputError(f"{path} is not a run directory: it has no lineage.json")
        return directory

    def rollouts_file(self, step: int, held_out: bool = False) -> Path:
        return self.path / ("validation" if held_out else "rollouts") / f"{files.step_name(step)}.jsonl"

    def rollouts_files(self, held_out: bool = False) -> dict[int, Path]:
        folder = self.rollouts_file(0, held_out).parent
        numbered = (path for path in sorted(folder.glob("step-*.jsonl")) if path.stem[5:].isdigit())
        return {int(path.stem[5:]): path for path in numbered}

    def read_lineage(self) -> Lineage:
        """Return the run's lineage, which is empty until a run has begun here."""
        stored = files.read_record(self.lineage_file)
        return formats.decode_lineage(stored) if stored else Lineage()

    def write_lineage(self, lineage: Lineage) -> None:
        files.write_record(self.lineage_file, formats.encode_lineage(lineage))

    def update_lineage(self, **changes: Any) -> None:
        """Set these fields of the `Lineage`. The file is written only if that changes it."""
        if (changed := replace(stored := self.read_lineage(), **changes)) != stored:
            self.write_lineage(changed)

    def read_state(self) -> RunState:
        try:
            return formats.decode_state(files.read_record(self.state_file) or {})
        except DamagedError:
            return RunState()

    def update_state(self, **changes: Any) -> None:
        """Set these fields of the `RunState`."""
        files.write_record(self.state_file, formats.encode_state(replace(self.read_state(), **changes)))

    def last_trained_step(self) -> int:
        """Return the last step that has left metrics, a journal record or a checkpoint, even a damaged one."""
        return max(0, self.metrics.last_step(), *self.journal.trained_steps(), *self.checkpoints.steps())

    def image_errors(self, step: int) -> Iterator[tuple[Path, str]]:
        """Yield the path and the error of each of a step's entries that refers to a missing or damaged image."""
        for entry in self.journal.entries(step) if "image processor" in self.read_lineage().hashes else ():
            try:
                for sha256 in sorted(self.journal.media(entry)):
                    self.images.read(sha256)
            except DamagedError as error:
                yield self.journal.folder / entry, str(error)

    def is_finished(self) -> bool:
        state = self.read_state()
        if not state.finished or (state.finished.step != state.total_steps and not state.stop_reason):
            return False
        if self.model_folder.is_dir():
            return True
        lineage = self.read_lineage()
        return lineage.settings["mode"] == "collect" or (self.adapter_folder.is_dir() and not lineage.final_model)

    def keep_foreign_files(self, folder: Path, is_written_by_pawl: Callable[[Path], bool]) -> Path | None:
        """Move the files that Pawl did not write to `kept/` before `folder` is deleted, and return their folder."""
        kept = SideFolder(self.path, self.kept_folder)
        for path in sorted(folder.rglob("*")):
            if path.is_symlink() or not (path.is_dir() or is_written_by_pawl(path)):
                kept.move(path)
        return kept.folder if kept.folder.exists() else None

    def remove_checkpoint(self, step: int) -> None:
        self.keep_foreign_files(self.checkpoints.path(step), self.checkpoints.written_files(step).__contains__)
        files.remove_folder(self.checkpoints.path(step))

    def is_in_use(self) -> bool:
        return locks.is_locked(self._lock_file)

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Create the directory if necessary, and hold its lock so that no other process trains in it."""
        require_outside_runs(self.path, "--run-dir")
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            is_ours = self.lineage_file.exists() or self.restoring_file.exists()
            if not is_ours and any(not item.name.startswith(".") for item in self.path.iterdir()):
                raise InputError(f"{self.path} holds files that are not a Pawl run. Choose another --run-dir.")
            held = locks.try_lock(self._lock_file)
            if held is None:
                time.sleep(0.2)  # `is_in_use` takes the lock for an instant.
                held = locks.try_lock(self._lock_file)
        except OSError as error:
            if is_disk_full(error):
                raise
            raise InputError(f"{self.path} cannot be the run directory: {error.strerror}") from None
        if held is None:
            raise InputError(f"{self.path} is in use by another process.")
        with held:
            yield


class SideFolder:
    """A new folder in `damaged/` or `kept/`, in which files keep the paths that they had in the run directory."""

    def __init__(self, run_dir: Path, parent: Path) -> None:
        self._run_dir = run_dir
        self.folder = parent / str(time.time_ns())

    def target_of(self, path: Path) -> Path:
        target = self.folder / path.relative_to(self._run_dir)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def move(self, path: Path) -> None:
        if path.is_symlink() or path.exists():
            path.rename(self.target_of(path))
