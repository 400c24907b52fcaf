"""Grading a recipe's samples, each by its dataset's environment."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from pawl.components.environments.base import Attempt
from pawl.components.environments.identity import combined_code, distinct_environments, environment_name
from pawl.components.environments.isolation import EDITED, IsolatedEnvironment
from pawl.components.errors import PawlError
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Annotation, Grade, Group, samples_of


class Grader:
    """Has a process for each environment. Not for several threads at once."""

    def __init__(self, recipe: Recipe) -> None:
        self._settings = environments(recipe)
        with ExitStack() as stack:
            self._running = [stack.enter_context(IsolatedEnvironment(recipe, x)) for x in distinct_environments(recipe)]
            self._stack = stack.pop_all()
        self.code_digest = combined_code(recipe, [environment.code_digest for environment in self._running])

    def __enter__(self) -> "Grader":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """Exactly one grade for each attempt, in order, whatever the environments do."""
        if unknown := {attempt.source for attempt in attempts} - set(self._settings):
            raise PawlError(f"These samples are from data.{min(unknown)}, which the recipe no longer has.")
        grades: dict[int, Grade] = {}
        for environment in self._running:
            own = [index for index, x in enumerate(attempts) if self._settings[x.source] == environment.settings]
            for index, grade in zip(own, environment.grade([attempts[index] for index in own]), strict=True):
                # Beside other environments a plain reward is a component too, or it would be lost where they count.
                if len(self._running) > 1 and not grade.components and grade.error is None:
                    grade = replace(grade, components={environment_name(environment.settings): grade.reward})
                grades[index] = grade
        return [grades[index] for index in range(len(attempts))]

    def annotate(self, groups: Sequence[Group]) -> dict[str, Annotation]:
        """A grade for each sample, by its id."""
        attempts = [
            Attempt(g.prompt.text, s.completion, g.prompt.row, g.prompt.source) for g in groups for s in g.samples
        ]
        notes = {}
        for sample, attempt, grade in zip(samples_of(groups), attempts, self.grade(attempts), strict=True):
            exclude = grade.error and self._settings[attempt.source].on_error == "exclude"
            notes[sample.id] = Annotation(grade=grade, weight=0.0 if exclude else None)
        return notes

    def require_code(self, digest: str | None) -> None:
        if digest != self.code_digest:
            self.close()
            raise PawlError(EDITED)

    def close(self) -> None:
        self._stack.close()
