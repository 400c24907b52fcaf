"""Early stopping by patience or target. It is decided from stored metrics alone, so a restart decides the same."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from pawl.components.config.schema import EarlyStoppingSettings, Recipe
from pawl.components.recipe.logged_metrics import stopping_rule
from pawl.components.runs.validations import Validations
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import BestStep

Point = tuple[int, float | None]  # A step and its value of the metric, which is None if it was not finite.


class Standing(NamedTuple):
    best: BestStep | None = None
    stop_reason: str | None = None  # Why the run should end at the last point.


def judge(points: Sequence[Point], rule: EarlyStoppingSettings) -> Standing:
    """Find the best point, and decide whether to stop at the last one. `rule` is a result of `stopping_rule`."""
    assert rule.metric is not None
    sign, best, level, waited, value = 1 if rule.higher_is_better else -1, None, None, 0, None
    for end in range(rule.window, len(points) + 1):
        finite = [x for _, x in points[end - rule.window : end] if x is not None]
        value, waited = fmean(finite) if len(finite) == rule.window else None, waited + 1
        if value is not None and (best is None or sign * value > sign * best.value):
            best = BestStep(rule.metric, points[end - 1][0], value)
        if value is not None and (level is None or sign * (value - level) > rule.min_delta):
            level, waited = value, 0
    name = rule.metric if rule.window == 1 else f"the mean of the last {rule.window} values of {rule.metric}"
    if rule.target is not None and value is not None and sign * value >= sign * rule.target:
        return Standing(
            best, f"{name} is {value:.4g}, which meets the target {rule.target:g} (train.early_stopping.target)"
        )
    if rule.patience is not None and waited >= rule.patience:
        margin = f" by more than {rule.min_delta:g}" if rule.min_delta else ""
        span = f"{waited} {'validation' if rule.metric.startswith('validation/') else 'step'}{'s' * (waited > 1)}"
        return Standing(best, f"{name} has not improved{margin} for {span} (train.early_stopping.patience)")
    return Standing(best)


def has_update(line: Mapping[str, Any]) -> bool:
    """Return whether a step's metrics show that it changed the policy."""
    return bool(line.get("train/updates") and line["train/global_valid_toks"])


class EarlyStopping:
    """Follows a run's metrics. `standing` is that of the last finished step, and empty without a rule."""

    def __init__(self, recipe: Recipe, directory: RunDirectory) -> None:
        self._rule, self._directory = stopping_rule(recipe), directory
        self._points: list[Point] = []
        self._step, self.has_trained = 0, False
        for line in directory.metrics.read():
            self._add(line)
        self.standing = self._judge()

    def lacks_metric(self, line: Mapping[str, Any]) -> str | None:
        """Return the rule's metric if a step should have it and does not, as when a reward drops a component."""
        metric = self._rule.metric if self._rule else None
        is_due = "validation/samples" in line if str(metric).startswith("validation/") else has_update(line)
        return metric if is_due and metric not in line else None

    def record(self, line: Mapping[str, Any]) -> None:
        self.standing = self._judge() if self._add(line) else Standing(self.standing.best)

    def _add(self, line: Mapping[str, Any]) -> bool:
        """Take a step's metrics. Steps before the policy's first update, such as a critic's warm-up, do not count."""
        self._step, self.has_trained = line["step"], self.has_trained or has_update(line)
        if self._rule is None or self._rule.metric not in line or not (self.has_trained or self._step == 0):
            return False
        self._points.append((self._step, line[str(self._rule.metric)]))
        return True

    def _judge(self) -> Standing:
        if self._rule is None or not self._points:
            return Standing()
        validations, last = Validations(self._directory), self._points[-1][0]
        if str(self._rule.metric).startswith("validation/"):  # Only like is compared with like.
            points = [point for point in self._points if not validations.changes(point[0], last)]
        else:
            since = validations.training_reward(last)
            points = [point for point in self._points if point[0] >= since]
        standing = judge(points, self._rule)
        may_stop = last == self._step > self._directory.read_lineage().inherited_steps
        return standing if may_stop else Standing(standing.best)


def stays_stopped(directory: RunDirectory, recipe: Recipe) -> bool:
    """Return whether a run that ended early would, under this recipe, end at the same step."""
    return bool(directory.read_state().stop_reason and EarlyStopping(recipe, directory).standing.stop_reason)


def finished_note(directory: RunDirectory) -> str:
    """Return the message for a command that finds its run finished."""
    state = directory.read_state()
    if state.stop_reason and state.finished:
        return (
            f"This run has finished already. It stopped early, at step {state.finished.step}: {state.stop_reason}. "
            "To go on, ask for more train.steps or relax train.early_stopping, whichever ends it there."
        )
    return "This run has finished already. Ask for more train.steps to go on."
