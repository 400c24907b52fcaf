"""The handling of failed gradings: what reward each gets, and whether the run may go on."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pawl.components.config.derived import environments
from pawl.components.config.schema import Recipe
from pawl.components.errors import PawlError
from pawl.components.records import Annotation, Grade, Group


class GradingCounts(NamedTuple):
    """The number of one dataset's gradings that had the same outcome: graded, failed or not applicable."""

    source: str
    first_error: str | None
    gradings: int
    applies: bool = True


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
    names = sorted({name for grade in graded for name in grade.components})
    components = {name: _lowest({grade.components.get(name, 0.0) for grade in graded}) for name in names}
    return replace(failed, reward=_lowest({grade.reward for grade in graded}), components=components, floored=True)


def _lowest(rewards: set[float]) -> float:
    """Return the lowest reward. If all tie, return at most 0, since sharing the group's best is no penalty."""
    return min(rewards if len(rewards) > 1 else {0.0, *rewards})


def outcomes_of(groups: Iterable[Group], notes: Mapping[str, Annotation]) -> list[GradingCounts]:
    """Summarise the gradings as at most three counts for each dataset, for a grader to send to the driver."""
    errors: dict[tuple[str, bool, bool], list[str | None]] = {}
    for group in groups:
        for grade in (notes[sample.id].grade or Grade() for sample in group.samples):
            errors.setdefault((group.prompt.source, bool(grade.error), grade.applies), []).append(grade.error)
    return [GradingCounts(source, found[0], len(found), applies) for (source, _, applies), found in errors.items()]


def check_gradings(recipe: Recipe, outcomes: Sequence[GradingCounts], of: str = "", advice: str = "") -> str | None:
    """Return a message for the user if any grading failed. Raise it if none succeeded, or if `on_error` is `stop`."""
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
