"""The layout of a run directory, and who may use it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pawl.components.errors import DamagedError, InputError, is_disk_full
from pawl.components.images.store import ImageStore
from pawl.components.storage import files, locks
from pawl.components.storage.checkpoints import Checkpoints
from pawl.components.storage.checksums import Checksums
from pawl.components.storage.journal import Journal
from pawl.components.storage.metrics_log import MetricsLog


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.journal = Journal(self.path / "journal")
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = MetricsLog(self.path / "metrics.jsonl")
        self.checksums = Checksums(self.path / "checksums.jsonl")
        self.images = ImageStore(self.path / "images")
        self.model_folder = self.path / "model"
        self.adapter_folder = self.path / "adapter"
        self.damaged_folder = self.path / "damaged"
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

    def lineage(self) -> dict[str, Any]:
        """Empty until a run has begun here."""
        return files.read_record(self.lineage_file) or {}

    def state(self) -> dict[str, Any]:
        """Notes that a run can do without: the steps planned, where it finished, its last error."""
        try:
            return files.read_record(self.state_file) or {}
        except DamagedError:
            return {}

    def update_state(self, **values: Any) -> None:
        files.write_record(self.state_file, self.state() | values)

    def last_trained_step(self) -> int:
        """By any of the traces that a step leaves, sound or not."""
        return max(0, self.metrics.last_step(), *self.journal.trained_steps(), *self.checkpoints.steps())

    def image_faults(self, step: int) -> Iterator[tuple[Path, str]]:
        """The journal's entries of this step that refer to an image that is missing or damaged, and why."""
        for entry in self.journal.entries(step) if "image processor" in self.lineage().get("hashes", ()) else ():
            try:
                for sha256 in sorted(self.journal.media(entry)):
                    self.images.read(sha256)
            except DamagedError as error:
                yield self.journal.folder / entry, str(error)

    def is_finished(self) -> bool:
        state = self.state()
        if not state.get("finished") or state["finished"]["step"] != state["total_steps"]:
            return False
        return self.model_folder.is_dir() or self.lineage()["settings"]["mode"] == "collect"

    def is_in_use(self) -> bool:
        return locks.is_locked(self._lock_file)

    @contextmanager
    def owned(self) -> Iterator[None]:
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
