"""Comparing models on the same held-out rows: the metrics of `pawl eval`, and whether a new model is better."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Literal

from pawl.components.core.handles import Metrics
from pawl.components.errors import InputError, PawlError
from pawl.components.metrics import sample_scores as scoring
from pawl.components.metrics.evaluation import (
    SIGNIFICANCE,
    interval,
    majority_reward,
    paired_difference,
    pass_at,
    permutation_p_value,
)
from pawl.components.metrics.sample_scores import (
    MEASURES,
    RowKey,
    SampleScore,
    floor_rewards,
    leading_measure,
    row_scores,
)
from pawl.components.metrics.summary import component_means, prefixed
from pawl.components.records import Row

_SECTIONS = ("validation", "against")


@dataclass(frozen=True)
class Results:
    """One model's held-out results. It has `sample_scores` if its samples were graded, and otherwise `by_row`."""

    metrics: Metrics
    samples: list[Row]
    by_row: dict[str, dict[RowKey, float]] = field(default_factory=dict)  # Each row's `loss` or `teacher_gap`.
    sample_scores: list[SampleScore] = field(default_factory=list)
    votes: list[str | None] = field(default_factory=list)  # The answer of each sample in `sample_scores`.


def side_by_side(models: Sequence[Results], samples_per_row: int) -> Metrics:
    """Return the first model's metrics under `validation/`, the second's under `against/`, and their `difference/`."""
    if models[0].sample_scores:
        models = _on_shared_rows(models, samples_per_row)
    metrics = {
        name.replace("validation", section, 1): value
        for section, model in zip(_SECTIONS, models, strict=False)
        for name, value in model.metrics.items()
    }
    for measure in models[0].by_row if len(models) > 1 else ():
        first, second = (model.by_row[measure] for model in models)
        if not (shared := [row for row in first if row in second]):  # Their tokenizers may let different rows fit.
            raise InputError("No held-out row fits both models.")
        difference = paired_difference([first[row] for row in shared], [second[row] for row in shared])
        metrics |= prefixed(f"difference/{measure}", difference)
    return metrics


def _on_shared_rows(models: Sequence[Results], samples_per_row: int) -> list[Results]:
    """Recompute each model's metrics and row scores from only the rows that were graded for all the models."""
    by_model = scoring.floor_rewards(*(model.sample_scores for model in models))
    shared = set.intersection(*(set(row_scores(scores, MEASURES["reward"])) for scores in by_model))
    if not shared:
        if error := next((x.error for scores in by_model for x in scores if x.error), None):
            raise PawlError(f"No held-out row was graded{' for both models' if len(models) > 1 else ''}. {error}")
        raise InputError("No held-out row fits both models.")
    by_model = [[x if x.row_key in shared else SampleScore(x.row_key, None) for x in scores] for scores in by_model]
    leading, results = leading_measure(*by_model), []
    for model, scores in zip(models, by_model, strict=True):
        counted = scores if leading == "accuracy" else [replace(x, correct=None) for x in scores]
        by_row = {"accuracy": row_scores(counted, MEASURES[leading]), "reward": row_scores(counted, MEASURES["reward"])}
        metrics = scoring.score_metrics(counted) | component_means([x.components for x in counted])
        for name, values in by_row.items():
            metrics[f"{name}_low"], metrics[f"{name}_high"] = interval(list(values.values()))
        if samples_per_row > 1:
            metrics |= _pass_and_majority(counted, model.votes, samples_per_row)
        others = {name: x for name, x in model.metrics.items() if name != "validation/correct_samples"}
        results.append(replace(model, metrics=others | prefixed("validation", metrics), by_row=by_row))
    return results


def _pass_and_majority(scores: Sequence[SampleScore], votes: Sequence[str | None], count: int) -> dict[str, float]:
    """Return pass@k and the majority vote's score. A row with fewer than k graded samples is left out of pass@k."""
    measure, metrics = MEASURES[leading_measure(scores)], {}
    rows, answers = scoring.values_by_row(scores, measure), defaultdict(list)
    for k in sorted({count, *(2**power for power in range(count.bit_length()))}):
        if enough := [values for values in rows.values() if len(values) >= k]:
            metrics[f"pass@{k}"] = fmean(pass_at(k, values) for values in enough)
    for score, vote in zip(scores, votes, strict=True):
        if measure(score) is not None:
            answers[score.row_key].append(vote)
    return metrics | {f"majority@{count}": fmean(majority_reward(answers[row], x) for row, x in rows.items())}


@dataclass(frozen=True)
class Verdict:
    """The result of `judge`. The two scores and `p_value` cover the `rows` that were graded for both models."""

    outcome: Literal["better", "not better", "undecided"]
    measure: str
    candidate: float | None
    current: float | None
    rows: int
    p_value: float
    failed_rows: int  # The number of rows with a failed grading for either model.
    first_error: str | None

    @property
    def lead(self) -> float:
        """How much better the candidate's score is. Rewards should rise, and losses fall."""
        difference = (self.candidate or 0.0) - (self.current or 0.0)
        return difference if self.measure in MEASURES else -difference


def judge_results(candidate: Results, current: Results) -> Verdict:
    """Compare two models by their graded samples or, if they have none, by each row's loss or gap to the teacher."""
    if not candidate.by_row:
        return judge(candidate.sample_scores, current.sample_scores)
    ((name, ours),) = candidate.by_row.items()
    theirs = current.by_row[name]
    rows = [row for row in sorted(ours.keys() & theirs.keys()) if math.isfinite(theirs[row])]
    if not rows:
        return Verdict("undecided", name, None, None, 0, 1.0, 0, None)
    gains = [theirs[row] - ours[row] for row in rows]
    if not all(map(math.isfinite, gains)):  # The candidate has diverged.
        return Verdict("not better", name, None, None, 0, 1.0, 0, None)
    p_value = permutation_p_value(gains)
    means = fmean(ours[row] for row in rows), fmean(theirs[row] for row in rows)
    is_better = sum(gains) > 0 and p_value < SIGNIFICANCE
    return Verdict("better" if is_better else "not better", name, *means, len(rows), p_value, 0, None)


def judge(candidate: Sequence[SampleScore], current: Sequence[SampleScore]) -> Verdict:
    """Compare two models. The candidate wins only if its lead is significant with every failed grading against it.

    The outcome is undecided if the candidate does not win, but the failed gradings could have put it ahead.
    """
    candidate, current = floor_rewards(candidate, current)
    name = leading_measure(candidate, current)
    measure = MEASURES[name]
    ours, theirs = (row_scores(scores, measure) for scores in (candidate, current))
    our_graded, their_graded = (row_scores((x for x in some if not x.error), measure) for some in (candidate, current))
    our_failed, their_failed = _failed(candidate), _failed(current)
    seen = [0.0, 1.0, *ours.values(), *theirs.values()]
    lowest, highest = min(seen), max(seen)

    worst, best = [], []
    for row in sorted((ours.keys() | our_failed) & (theirs.keys() | their_failed)):
        ours_or_lowest = ours.get(row, lowest)
        if row in their_graded or row not in theirs:
            worst.append(ours_or_lowest - their_graded.get(row, highest))
        # Otherwise the current model broke the grader. That may be a flaw in the reward, so it is no win.
        our_best = highest if row in our_failed else ours_or_lowest
        best.append(our_best - (lowest if row in their_failed else theirs[row]))

    failed_rows = len(our_failed | their_failed)
    is_better = sum(worst) > 0 and permutation_p_value(worst) < SIGNIFICANCE
    is_open = failed_rows > 0 and sum(best) > 0
    shared = sorted(our_graded.keys() & their_graded.keys())
    return Verdict(
        "better" if is_better else "undecided" if is_open else "not better",
        name,
        fmean(ours[row] for row in shared) if shared else None,
        fmean(theirs[row] for row in shared) if shared else None,
        len(shared),
        permutation_p_value([ours[row] - theirs[row] for row in shared]),
        failed_rows,
        next((score.error for score in (*candidate, *current) if score.error), None),
    )


def _failed(scores: Sequence[SampleScore]) -> set[RowKey]:
    return {score.row_key for score in scores if score.error}
