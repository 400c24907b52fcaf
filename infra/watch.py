"""Whether a run should take another step: within its time, and still able to learn."""

import time
from collections import deque

from pawl.components.errors import CannotLearnError
from pawl.components.handles import Metrics
from pawl.components.health import diagnose, longest_window
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.stop import Stop


class Watch:
    def __init__(self, recipe: Recipe, directory: RunDirectory, stop: Stop, began: float) -> None:
        """`began` is when the command did, by `time.monotonic`."""
        self._recipe, self._directory, self._stop, self._began = recipe, directory, stop, began
        self._seconds: deque[float] = deque(maxlen=20)
        self.reload()

    def reload(self) -> None:
        # Steps that have stopped the run once, or were its parent's, do not count against a mended one.
        inherited = self._directory.lineage().get("parent", {}).get("step", 0)
        excused = max(self._directory.state().get("diagnosed_at", 0), inherited)
        lines = (line for line in self._directory.metrics.read() if line["step"] > excused)
        self._lines = deque(lines, maxlen=longest_window(self._recipe.health))

    def record(self, step: int, metrics: Metrics) -> None:
        if step:
            self._lines.append({"step": step, **metrics})
            self._seconds.append(metrics["timing/train/total_step_time"] or 0)

    def before_step(self, save_seconds: float) -> None:
        saving = self._recipe.checkpoint
        if reason := diagnose(self._lines, self._recipe.health, self._recipe.rollout.samples_per_prompt):
            self._directory.update_state(diagnosed_at=self._lines[-1]["step"])
            raise CannotLearnError(f"The run cannot learn. {reason}")
        # Each start takes a step at least, or a job that is queued again and again would never end.
        if saving.budget_seconds is not None and self._seconds:
            needed = 2 * (max(self._seconds) + save_seconds)  # A save may have to wait for the one before.
            if time.monotonic() - self._began + needed > saving.budget_seconds:
                self._stop.request(f"another step might pass checkpoint.must_save_by ({saving.must_save_by})")
        self._stop.check()
