"""A line in the terminal for each step."""

import statistics
from collections import deque
from collections.abc import Container

from pawl.components.handles import StepFinished

_BAR_WIDTH = 16


class ProgressPrinter:
    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=20)

    def __call__(self, event: str | StepFinished) -> None:
        print(event if isinstance(event, str) else self._line(event), flush=True)

    def _line(self, event: StepFinished) -> str:
        metrics = {name: value for name, value in event.metrics.items() if value is not None}
        filled = _BAR_WIDTH * event.step // event.total_steps
        parts = [f"[{'#' * filled:{_BAR_WIDTH}}] step {event.step:{len(str(event.total_steps))}}/{event.total_steps}"]
        if event.step:
            self._seconds.append(metrics["timing/train/total_step_time"])
            left = statistics.fmean(self._seconds) * (event.total_steps - event.step)
            parts += [
                f"{name} {metrics[f'train/{name}']:.3f}"
                for name in _first(metrics, "train", "reward", "teacher_gap", "loss")
            ]
            parts += [f"{self._seconds[-1]:5.1f} s", f"{_clock(left)} left"]
        for name in _first(metrics, "validation", "accuracy", "teacher_gap", "loss"):
            parts.append(f"validation {name} {metrics[f'validation/{name}']:.3f}")
        return "  ".join(parts)


def _first(metrics: Container[str], section: str, *names: str) -> list[str]:
    return [name for name in names if f"{section}/{name}" in metrics][:1]


def _clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
