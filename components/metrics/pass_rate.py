"""The fraction of a training group's samples that passed, by which a curriculum judges the group's prompt."""

import math
from collections.abc import Mapping
from statistics import fmean

from pawl.components.metrics.sample_scores import VERL_CORRECT, score_groups
from pawl.components.records import Grade, Group


def pass_rate(group: Group, correct: Mapping[str, str], pass_reward: float | None) -> float | None:
    """Return the pass rate, or None if no sample counts. `correct` is the result of `correct_components`.

    A sample that broke the grader fails. One that a service could not grade says nothing about the prompt.
    """
    scored = zip(group.samples, score_groups([group], correct), strict=True)
    counted = [(sample.grade, score) for sample, score in scored if score.reward is not None]
    if not counted:
        return None
    logs_correct = all(VERL_CORRECT in grade.logged for grade, _ in counted if grade.is_graded)
    if group.prompt.source in correct or logs_correct:
        return fmean(bool(score.correct) for _, score in counted)
    return fmean(grade.is_graded and grade.reward >= _pass_mark(grade, pass_reward) for grade, _ in counted)


def _pass_mark(grade: Grade, stated: float | None) -> float:
    """Return the least reward that passes. Of a list of rewards, one for the format alone must not be enough."""
    if stated is not None:
        return stated
    return math.fsum(weight for weight in grade.weights.values() if weight > 0) if grade.weights else 1.0
