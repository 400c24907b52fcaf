"""The handling of failed gradings: what reward each gets, and whether the run may go on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pawl.components.config.derived import environments
from pawl.components.config.schema import Recipe
from pawl.components.errors import PawlError
from pawl.components.records import Annotation, Grade, Group
from pawl.components.rewards.weighted_sum import logging_failures


class GradingCounts(NamedTuple):
    """The number of one dataset's gradings that had the same outcome: graded, failed or not applicable."""

    source: str
    first_error: str | None
    gradings: int
    applies: bool = True
    logged_reward: str | None = None  # If set, these are the failures of that reward, whose weight is 0.


def settle_group(group: Group, grades: Sequence[Grade], on_error: str) -> dict[str, Annotation]:
    """Apply `on_error` to a group's grades, and return them by sample id. An excluded sample gets weight 0."""
    graded, notes = [grade for grade in grades if grade.is_graded], {}
    for sample, grade in zip(group.samples, grades, strict=True):
        is_excluded = on_error == "exclude" or (on_error == "lowest" and grade.transient) or not sample.num_trained
        if not grade.applies or (grade.error and is_excluded):
            notes[sample.id] = Annotation(grade=grade, weight=0.0)
        else:
            is_floored = grade.error and on_error == "lowest"
            notes[sample.id] = Annotation(grade=_floored(grade, graded) if is_floored else grade)
    return notes


def is_settled_otherwise(group: Group, on_error: str) -> bool:
    """Return whether a graded group has a failure that was handled under another value of `on_error`."""
    blamed = (x.grade for x in group.samples if x.grade.error and not x.grade.transient and x.num_trained)
    return any(grade.floored != (on_error == "lowest") for grade in blamed)


def _floored(failed: Grade, graded: Sequence[Grade]) -> Grade:
    """Give a failed grade the group's worst reward and components. Under a negative weight, the highest is worst."""
    weights = {name: weight for grade in graded for name, weight in grade.weights.items()}
    components = {}
    for name in sorted({name for grade in graded for name in grade.components}):
        values = {grade.components.get(name, 0.0) for grade in graded if name in grade.weights or not weights}
        components[name] = _lowest(values) if weights.get(name, 1) > 0 else max(values)
    reward = _lowest({grade.reward for grade in graded})
    return replace(failed, reward=reward, components=components, floored=True, weights=weights or failed.weights)


def _lowest(rewards: set[float]) -> float:
    """Return the lowest reward. If all tie, return at most 0, since sharing the group's best is no penalty."""
    return min(rewards if len(rewards) > 1 else {0.0, *rewards})


def outcomes_of(groups: Iterable[Group], notes: Mapping[str, Annotation]) -> list[GradingCounts]:
    """Summarise the gradings as a few counts for each dataset, for a grader to send to the driver."""
    errors: dict[tuple[str, bool, bool, str | None], list[str | None]] = {}
    for group in groups:
        for grade in (notes[sample.id].grade or Grade() for sample in group.samples):
            errors.setdefault((group.prompt.source, bool(grade.error), grade.applies, None), []).append(grade.error)
            for name, error in logging_failures(grade).items():
                errors.setdefault((group.prompt.source, True, True, name), []).append(error)
    return [GradingCounts(source, x[0], len(x), applies, name) for (source, _, applies, name), x in errors.items()]


def check_gradings(recipe: Recipe, outcomes: Sequence[GradingCounts], of: str = "", advice: str = "") -> str | None:
    """Return a message for the user if any grading failed. Raise it if none succeeded, or if `on_error` is `stop`."""
    messages = [_check_weighted(recipe, [outcome for outcome in outcomes if not outcome.logged_reward], of, advice)]
    for name in dict.fromkeys(filter(None, (outcome.logged_reward for outcome in outcomes))):
        failed = [outcome for outcome in outcomes if outcome.logged_reward == name]
        count = f"{sum(outcome.gradings for outcome in failed)} samples{of and f' of {of}'}"
        messages.append(f"The reward {name}, which is only logged, failed on {count}: {failed[0].first_error}")
    return "\n".join(filter(None, messages)) or None


def _check_weighted(recipe: Recipe, outcomes: Sequence[GradingCounts], of: str, advice: str) -> str | None:
    if outcomes and not any(outcome.applies for outcome in outcomes):
        message = f"The reward returned None for every sample{of and f' of {of}'}, so nothing is graded."
        raise PawlError(f"{message}\n{advice}".rstrip())
    outcomes = [outcome for outcome in outcomes if outcome.applies]
    failed = [outcome for outcome in outcomes if outcome.first_error]
    if not failed:
        return None
    settings = environments(recipe)
    fatal = [outcome for outcome in failed if settings[outcome.source].on_error == "stop"]
    source, error, *_ = (fatal or failed)[0]
    failures, total = (sum(outcome.gradings for outcome in some) for some in (failed, outcomes))
    how_many = "All" if failures == total else f"{failures} of"
    which = f" in data.{source}" if "." in source else ""
    message = f"{how_many} {total} gradings{of and f' of {of}'} failed. The first{which}: {error}"
    if fatal or failures == total:
        raise PawlError(f"{message}\n{advice}".rstrip())
    return message
