"""Which gradings failed, and whether the work may go on."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from pawl.components.errors import PawlError
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Annotation, Group


class Outcome(NamedTuple):
    """Of a dataset's gradings that failed, or of those that did not."""

    source: str
    first_error: str | None
    gradings: int


def outcomes_of(groups: Iterable[Group], notes: Mapping[str, Annotation]) -> list[Outcome]:
    """At most two for each dataset, to send from each grader to whoever judges the whole batch."""
    errors: dict[tuple[str, bool], list[str | None]] = {}
    for group in groups:
        for grade in (notes[sample.id].grade for sample in group.samples):
            error = grade.error if grade else None
            errors.setdefault((group.prompt.source, bool(error)), []).append(error)
    return [Outcome(source, own[0], len(own)) for (source, _), own in errors.items()]


def check_gradings(recipe: Recipe, outcomes: Sequence[Outcome], of: str = "", advice: str = "") -> str | None:
    """A message for the user if any grading failed. Raises it if all did, or one whose `on_error` is `stop`."""
    failed = [outcome for outcome in outcomes if outcome.first_error]
    if not failed:
        return None
    settings = environments(recipe)
    fatal = [outcome for outcome in failed if settings[outcome.source].on_error == "stop"]
    source, error, _ = (fatal or failed)[0]
    failures, total = (sum(outcome.gradings for outcome in some) for some in (failed, outcomes))
    share = "All" if failures == total else f"{failures} of"
    which = f" in data.{source}" if "." in source else ""
    message = f"{share} {total} gradings{of and f' of {of}'} failed. The first{which}: {error}"
    if fatal or failures == total:
        raise PawlError(f"{message}\n{advice}".rstrip())
    return message
