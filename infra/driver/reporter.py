"""Measures a run's steps, reports them to `metrics.jsonl`, the trackers and the user, and checks their health."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pawl.components.core.display import Display
from pawl.components.core.handles import Listener, Metrics, StepFinished
from pawl.components.errors import CannotLearnError, brief
from pawl.components.metrics.health import diagnose, longest_window
from pawl.components.metrics.sample_scores import with_display_names
from pawl.components.metrics.summary import Summary, prefixed
from pawl.components.runs.callbacks import Step, Watcher
from pawl.components.runs.early_stopping import EarlyStopping
from pawl.infra.driver.activities import Activities
from pawl.infra.driver.context import RunContext
from pawl.infra.driver.run_warnings import Warnings
from pawl.infra.pools.pool import Pool
from pawl.infra.services.flow_runs import FlowRuns
from pawl.infra.tracking.base import StepReport
from pawl.infra.tracking.tracker import Tracker

# Where NeMo RL has a name for a stage's time, that name is used.
_TIMING_NAMES = {
    "sync_weights": "prepare_for_generation/total",
    "generate": "generation",
    "logprob": "policy_and_reference_logprobs",
    "train": "policy_training",
}


class Reporter:
    """A run's outputs: its metrics, trackers, listener and mirror, and the timer and health checks that feed them."""

    def __init__(
        self, context: RunContext, tracker: Tracker, listener: Listener, mirror: Callable[[], None], began: float
    ) -> None:
        self._context, self._tracker, self.notify, self.push_to_mirror = context, tracker, listener, mirror
        self._watcher = listener if isinstance(listener, Watcher) else Watcher(listener)
        self._asked_to_stop: Step | None = None
        self.activities = Activities(context, shown if isinstance(shown := self._watcher.listener, Display) else None)
        self.timer = StageTimer(self.activities.begin)
        self._warnings = Warnings(context, listener)
        self.health = HealthMonitor(context, began)
        self.flow_runs = FlowRuns(context.directory, context.stop)
        self.reload()

    def reload(self) -> None:
        """Read the finished steps from the run directory, which a repair may have rolled back."""
        self.last_finished_step = self._context.directory.metrics.last_step()
        self.health.reload()
        self._warnings.reload()
        self._stopping = EarlyStopping(self._context.recipe, self._context.directory)
        self._store_best()

    @property
    def best_step(self) -> int | None:
        """The best step so far under `early_stopping`. It gets a checkpoint."""
        return best.step if (best := self._stopping.standing.best) else None

    @property
    def stop_reason(self) -> str | None:
        """Why the run ends early, at its last finished step. It goes on until it has a model to export."""
        asked, step = self._asked_to_stop, self.last_finished_step
        is_ready = self._stopping.has_trained if self._context.recipe.mode == "train" else step > 0
        if not is_ready or step >= self._context.total_steps:
            return None
        return self._stopping.standing.stop_reason or (asked.stop_reason if asked and asked.step <= step else None)

    def finish_step(self, step: int, metrics: Metrics, peak_memory: Metrics, summary: Summary) -> None:
        """Append the step's line to `metrics.jsonl`, which marks the step as finished, and then report it."""
        self._context.directory.metrics.append(step, metrics)
        self.last_finished_step = step
        self.health.record(step, metrics)
        line = {"step": step, **metrics}
        self._stopping.record(line)
        self._store_best()
        # Memory goes only to the trackers, so that the files of two equal runs differ in nothing but timings.
        shown = with_display_names(metrics | peak_memory)
        numbers = {name: value for name, value in shown.items() if value is not None}
        self._tracker.log(StepReport(step, numbers, summary.histograms, summary.examples, self.flow_runs.innermost))
        event = StepFinished(step, self._context.total_steps, metrics)
        self.notify(event)
        self._warnings.record(line)
        if absent := self._stopping.lacks_metric(line):
            self._warnings.say_once("no metric", f"Step {step} has no {absent}. Early stopping skips such steps.")
        self._call_back(Step(self._context.directory, event))

    def _call_back(self, step: Step) -> None:
        self._watcher.call_back(step)
        if self._watcher.error is not None:
            self._context.stop.request(f"its callback raised {brief(self._watcher.error)}")
        elif step.stop_reason and not self._asked_to_stop:
            self._asked_to_stop = step

    def _store_best(self) -> None:
        directory, best = self._context.directory, self._stopping.standing.best
        if best != directory.read_state().best:
            directory.update_state(best=best)


class StageTimer:
    """Records the time and the peak memory of each stage of the current step."""

    def __init__(self, on_begin: Callable[[str], None]) -> None:
        self._on_begin = on_begin
        self.restart()

    def restart(self) -> None:
        self._began = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._peak_gb: dict[str, float] = {}
        self._last_read: Pool[Any] | None = None

    @contextmanager
    def stage(self, name: str, pool: Pool[Any]) -> Iterator[None]:
        self._on_begin(name)
        if pool is not self._last_read:  # Otherwise the end of the previous stage has just reset this pool's peak.
            pool.take_peak()
        began = time.perf_counter()
        yield
        timing = _TIMING_NAMES.get(name, name)
        self._seconds[timing] = self._seconds.get(timing, 0.0) + time.perf_counter() - began
        self._peak_gb[name] = max(self._peak_gb.get(name, 0.0), pool.take_peak() / 1e9)
        self._last_read = pool

    def take(self) -> tuple[Metrics, Metrics]:
        """Return the timings and memory peaks since the last call, and start timing the next step."""
        seconds = self._seconds | {"total_step_time": time.perf_counter() - self._began}
        taken = prefixed("timing/train", seconds), prefixed("memory/peak_gb", self._peak_gb)
        self.restart()
        return taken


class HealthMonitor:
    """Stops a run that cannot learn or is out of time. `began` is the `time.monotonic()` of the command's start."""

    def __init__(self, context: RunContext, began: float) -> None:
        self._recipe, self._directory, self._stop, self._began = context.recipe, context.directory, context.stop, began
        self._step_seconds: deque[float] = deque(maxlen=20)

    def reload(self) -> None:
        """Read the recent metrics, except those of steps that were inherited or have already stopped the run once."""
        ignored_through = max(self._directory.read_state().diagnosed_at, self._directory.read_lineage().inherited_steps)
        lines = (line for line in self._directory.metrics.read() if line["step"] > ignored_through)
        self._lines = deque(lines, maxlen=longest_window(self._recipe.health))

    def record(self, step: int, metrics: Metrics) -> None:
        if step:
            self._lines.append({"step": step, **metrics})
            self._step_seconds.append(metrics["timing/train/total_step_time"] or 0)

    def check_before_step(self, save_seconds: float) -> None:
        """Raise `CannotLearnError` or `RunStoppedError` if the run should not take another step."""
        saving = self._recipe.checkpoint
        if reason := diagnose(self._lines, self._recipe.health, self._recipe.rollout.samples_per_prompt):
            self._directory.update_state(diagnosed_at=self._lines[-1]["step"])
            raise CannotLearnError(f"The run cannot learn. {reason}")
        # Each start takes at least one step. Otherwise a job that is requeued again and again would never end.
        if saving.budget_seconds is not None and self._step_seconds:
            needed = 2 * (max(self._step_seconds) + save_seconds)  # A save may have to wait for the previous one.
            if time.monotonic() - self._began + needed > saving.budget_seconds:
                self._stop.request(f"another step might pass checkpoint.must_save_by ({saving.must_save_by})")
        self._stop.check()
