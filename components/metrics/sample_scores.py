"""Scores of held-out samples, and the metrics over them. A sample that was not graded is left out."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import TypeVar

from pawl.components.config.derived import environments
from pawl.components.config.schema import Recipe
from pawl.components.records import Grade, Group, Row, Sample
from pawl.components.rewards.weighted_sum import logging_failures

VERL_CORRECT, VERL_REWARD = "acc", "score"
Value = TypeVar("Value")
RowKey = tuple[str, int]  # A held-out row's dataset and index.


@dataclass(frozen=True)
class SampleScore:
    """The reward and correctness that one held-out sample contributes to the metrics."""

    row_key: RowKey
    reward: float | None  # None if the sample is left out.
    correct: bool | None = None  # None if the sample is left out, or if the reward does not say what is correct.
    error: str | None = None  # If there is also a reward, the sample itself broke the grader.
    components: Mapping[str, float] = field(default_factory=dict)  # Includes the values that are only logged.

    @classmethod
    def of_row(cls, row: Row) -> "SampleScore":
        """Read a line of a validation file. An older line lacks `left_out`, so any error leaves its sample out."""
        reward = None if row.get("left_out", bool(row["error"])) else row["reward"]
        logged = {name: x for name, x in row.get("logged", {}).items() if not isinstance(x, str)}
        components = {} if row["error"] else logged | row["components"]
        return cls((row["source"], row["row"]), reward, row.get("correct"), row["error"], components)

    def as_columns(self) -> Row:
        """Return the columns that `of_row` needs in addition to those of a rollout."""
        counted = {} if self.reward is None else {"reward": self.reward}
        return {"left_out": self.reward is None, "correct": self.correct} | counted


Measure = Callable[[SampleScore], float | None]
MEASURES: dict[str, Measure] = {"accuracy": lambda score: score.correct, "reward": lambda score: score.reward}


def correct_components(recipe: Recipe) -> dict[str, str]:
    """Return, for each dataset that names one, the reward component that means a correct answer."""
    return {source: used.correct for source, used in environments(recipe).items() if used.correct}


def score_groups(groups: Sequence[Group], correct: Mapping[str, str]) -> list[SampleScore]:
    """Return a score for each sample, in order. `correct` is the result of `correct_components`.

    Without such a name, a dataset has right answers only if its reward logs verl's `acc`, or is a single number that
    is always 0 or 1.
    """
    samples = [(group.prompt, sample) for group in groups for sample in group.samples]
    graded = [(prompt.source, sample.grade) for prompt, sample in samples if sample.grade.is_graded]
    non_binary = {source for source, grade in graded if grade.reward not in (0, 1) or len(grade.components) > 1}
    sources = {source for source, _ in graded}
    lack_acc = {source for source, grade in graded if VERL_CORRECT not in grade.logged}
    correct = dict.fromkeys(sources - lack_acc, VERL_CORRECT) | dict(correct)
    named = correct.keys() & {prompt.source for prompt, _ in samples}
    # A dataset whose every sample broke the grader has no right answer, and must not drop out of the accuracy.
    has_accuracy = named or (sources and not non_binary)
    with_accuracy = named | ({prompt.source for prompt, _ in samples} - non_binary) if has_accuracy else set()
    scores = []
    for prompt, sample in samples:
        row_key, grade = (prompt.source, prompt.row_index), sample.grade
        if _is_left_out(sample):
            scores.append(SampleScore(row_key, None, error=grade.error))
            continue
        value = grade.value(correct[prompt.source]) if prompt.source in correct else grade.reward
        if value is None and correct.get(prompt.source) == VERL_REWARD and not grade.components:
            value = grade.reward
        is_judged = prompt.source in with_accuracy and not _is_declined(grade, correct.get(prompt.source))
        is_correct = (grade.is_graded and (value or 0) > 0) if is_judged else None
        components = {**grade.logged, **grade.components} if grade.is_graded else {}
        scores.append(SampleScore(row_key, grade.reward, is_correct, grade.error, components))
    return floor_rewards(scores)[0]


def _is_declined(grade: Grade, correct: str | None) -> bool:
    """Return whether the reward of a list that says what is correct does not apply to the sample."""
    if not (correct and grade.weights and grade.is_graded):
        return False
    name = correct.partition("/")[0]
    return grade.value(name) is None and name not in logging_failures(grade)


def _is_left_out(sample: Sample) -> bool:
    grade = sample.grade
    return not grade.applies or bool(grade.error and (grade.transient or not sample.weight))


def floor_rewards(*models: Sequence[SampleScore]) -> list[list[SampleScore]]:
    """Give each sample that broke the grader the lowest reward among all these models, and at most 0.

    A held-out group is often one sample, so the group's lowest would be 0, which beats every negative reward.
    """
    lowest = min([0.0, *(x.reward for some in models for x in some if x.reward is not None and not x.error)])
    return [[replace(x, reward=lowest) if x.error and x.reward is not None else x for x in some] for some in models]


def values_by_row(scores: Iterable[SampleScore], measure: Measure) -> dict[RowKey, list[float]]:
    """Return the values of each row's samples, without the rows that have none."""
    values = defaultdict(list)
    for score in scores:
        if (value := measure(score)) is not None:
            values[score.row_key].append(float(value))
    return dict(values)


def row_scores(scores: Iterable[SampleScore], measure: Measure) -> dict[RowKey, float]:
    return {row_key: fmean(values) for row_key, values in values_by_row(scores, measure).items()}


def leading_measure(*models: Sequence[SampleScore]) -> str:
    """Return `accuracy` if each of these models has one, and otherwise `reward`."""
    return "accuracy" if all(any(x.correct is not None for x in scores) for scores in models) else "reward"


def score_metrics(scores: Sequence[SampleScore]) -> dict[str, float]:
    """Return the means over rows. `accuracy` is the mean reward unless the result has `correct_samples`."""
    measure = leading_measure(scores)
    rewards, leading = row_scores(scores, MEASURES["reward"]), values_by_row(scores, MEASURES[measure])
    metrics = {
        "reward": _mean(rewards.values()),
        "accuracy": _mean(map(fmean, leading.values())),
        "pass_k": _mean(max(values) > 0 for values in leading.values()),
        "graded_rows": len(rewards),
    }
    return metrics | ({"correct_samples": sum(bool(x.correct) for x in scores)} if measure == "accuracy" else {})


def with_display_names(metrics: Mapping[str, Value]) -> dict[str, Value]:
    """Return the metrics to show to people, in which a mean reward is not called an accuracy.

    Stored and returned metrics keep `accuracy` for it, as NeMo RL's do. Beside a loss it is the accuracy on pairs.
    """
    shown = dict(metrics)
    for section in ("validation", "against"):
        is_accuracy = f"{section}/correct_samples" in shown or f"{section}/loss" in shown
        for suffix in () if is_accuracy else ("", "_low", "_high"):
            if f"{section}/accuracy{suffix}" in shown:
                shown.setdefault(f"{section}/reward{suffix}", shown.pop(f"{section}/accuracy{suffix}"))
    return shown


def _mean(values: Iterable[float]) -> float:
    return fmean(list(values) or [math.nan])
