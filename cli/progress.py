"""Shows the progress of a run in the terminal."""

import errno
import os
import statistics
import sys
from collections import deque
from collections.abc import Mapping
from pathlib import Path

from pawl.cli.output import for_output
from pawl.components.core.handles import StepFinished

_BAR_WIDTH = 16


class ProgressPrinter:
    """A run listener that prints each note, and one line for each finished step."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=20)

    def __call__(self, event: str | StepFinished) -> None:
        try:
            print(for_output(event) if isinstance(event, str) else self._line(event), flush=True)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            # The reader has gone, which is no reason to end a run. Later output, and the flush at exit, go nowhere.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def _line(self, event: StepFinished) -> str:
        from pawl.components.metrics.sample_scores import with_display_names

        metrics = {name: value for name, value in with_display_names(event.metrics).items() if value is not None}
        filled = _BAR_WIDTH * event.step // event.total_steps
        parts = [f"[{'#' * filled:{_BAR_WIDTH}}] step {event.step:{len(str(event.total_steps))}}/{event.total_steps}"]
        if event.step:
            self._seconds.append(metrics["timing/train/total_step_time"])
            minutes, seconds = divmod(round(statistics.fmean(self._seconds) * (event.total_steps - event.step)), 60)
            if metric := _first_metric(metrics, "train", "reward", "teacher_gap", "loss"):
                parts.append(metric)
            parts += [f"{self._seconds[-1]:5.1f} s", f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]
        if metric := _first_metric(metrics, "validation", "accuracy", "reward", "teacher_gap", "loss"):
            parts.append(f"validation {metric}")
        graded, rows = (metrics.get(f"validation/{name}") for name in ("graded_rows", "samples"))
        if graded not in (None, rows):
            parts.append(f"on {graded} of {rows} rows")
        return "  ".join(parts)


def _first_metric(metrics: Mapping[str, float], section: str, *names: str) -> str | None:
    """Format the first of the named metrics that the step has."""
    found = (f"{name} {metrics[f'{section}/{name}']:.3f}" for name in names if f"{section}/{name}" in metrics)
    return next(found, None)
