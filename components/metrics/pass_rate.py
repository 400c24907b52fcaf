"""The fraction of a training group's samples that passed, by which a curriculum judges the group's prompt."""

from collections.abc import Mapping
from statistics import fmean

from pawl.components.metrics.sample_scores import score_groups
from pawl.components.records import Group


def pass_rate(group: Group, correct: Mapping[str, str], pass_reward: float) -> float | None:
    """Return the pass rate, or None if no sample counts. `correct` is the result of `correct_components`.

    A sample that broke the grader fails. One that a service could not grade says nothing about the prompt.
    """
    counted = [score for score in score_groups([group], correct) if score.reward is not None]
    if not counted:
        return None
    if group.prompt.source in correct or all("acc" in score.components for score in counted if not score.error):
        return fmean(bool(score.correct) for score in counted)
    return fmean(not score.error and (score.reward or 0) >= pass_reward for score in counted)
