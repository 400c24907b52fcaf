"""The base of the listeners that draw a live run, and the record of what the run is doing right now."""

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from pawl.components.core.handles import StepFinished
from pawl.components.core.work_meter import Meter


@dataclass(frozen=True)
class Activity:
    """A stage in progress. Its `meters` are those of its phases, in order."""

    label: str
    run_dir: Path
    meters: Sequence[Meter] = ()
    began: float = field(default_factory=time.monotonic)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.began

    def count(self) -> tuple[int, int, str] | None:
        """Return the samples done and due in the latest phase, and a word for what was done to them."""
        counts = ((*meter.read(self.run_dir), meter.kind) for meter in reversed(self.meters))
        return next((count for count in counts if count[1]), None)


class Display(ABC):
    """A listener that also draws the stage in progress. A run opens it, sets its `activity`, and closes it."""

    def __init__(self) -> None:
        self.activity: Activity | None = None
        self.step, self.total_steps, self.has_kl = 0, 0, True
        self._seconds: deque[float] = deque(maxlen=20)

    def __call__(self, event: str | StepFinished) -> None:
        if isinstance(event, str):
            return self.show_note(event)
        self.step, self.total_steps = event.step, event.total_steps
        if event.step:
            self._seconds.append(event.metrics.get("timing/train/total_step_time") or 0.0)
        return self.show_step(event)

    @property
    def seconds_left(self) -> float | None:
        return fmean(self._seconds) * (self.total_steps - self.step) if self._seconds else None

    def open(self, step: int, total_steps: int, has_kl: bool) -> None:
        self.step, self.total_steps, self.has_kl = step, total_steps, has_kl
        self._seconds.clear()

    def close(self) -> None:
        self.activity = None

    @property
    @abstractmethod
    def is_live(self) -> bool:
        """Whether it draws bars, for which the workers must count their samples."""

    @abstractmethod
    def show_note(self, note: str) -> None: ...

    @abstractmethod
    def show_step(self, event: StepFinished) -> None: ...
