"""Which gradings failed, and whether the work may go on."""

from collections.abc import Iterable, Mapping, Sequence

from pawl.components.errors import PawlError
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Annotation, Group

Outcome = tuple[str, str | None]  # A sample's dataset, and the error if its grading failed.


def outcomes_of(groups: Iterable[Group], notes: Mapping[str, Annotation]) -> list[Outcome]:
    """Small enough to send from each grader to whoever judges the whole batch."""
    grades = ((group.prompt.source, notes[sample.id].grade) for group in groups for sample in group.samples)
    return [(source, grade.error if grade else None) for source, grade in grades]


def check_gradings(recipe: Recipe, outcomes: Sequence[Outcome], of: str = "", advice: str = "") -> str | None:
    """A message for the user if any grading failed. Raises it if all did, or one whose `on_error` is `stop`."""
    failed = [(source, error) for source, error in outcomes if error]
    if not failed:
        return None
    settings = environments(recipe)
    fatal = [(source, error) for source, error in failed if settings[source].on_error == "stop"]
    source, error = (fatal or failed)[0]
    share = "All" if len(failed) == len(outcomes) else f"{len(failed)} of"
    which = f" in data.{source}" if "." in source else ""
    message = f"{share} {len(outcomes)} gradings{of and f' of {of}'} failed. The first{which}: {error}"
    if fatal or len(failed) == len(outcomes):
        raise PawlError(f"{message}\n{advice}".rstrip())
    return message
