"""Grading a recipe's samples, each by its dataset's environment."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

from pawl.components.environments.base import Attempt
from pawl.components.environments.identity import combined_code, distinct_environments, environment_name
from pawl.components.environments.isolation import EDITED, IsolatedEnvironment
from pawl.components.errors import PawlError
from pawl.components.recipe.data_rules import environments
from pawl.components.recipe.episodes import PlayedSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Annotation, Grade, Group


class Grader:
    """Has a process for each environment. Not for several threads at once."""

    def __init__(self, recipe: Recipe) -> None:
        self._settings = environments(recipe)
        self._is_mixed = any(x != next(iter(self._settings.values())) for x in self._settings.values())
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
        self._require_known({attempt.source for attempt in attempts})
        grades: dict[int, Grade] = {}
        for environment in self._running:
            own = [index for index, x in enumerate(attempts) if self._settings[x.source] == environment.settings]
            grades.update(zip(own, environment.grade([attempts[index] for index in own]), strict=True))
        return [self._named(grades[index], attempt.source) for index, attempt in enumerate(attempts)]

    def annotate(self, groups: Sequence[Group]) -> dict[str, Annotation]:
        """A grade for each sample, by its id. An episode keeps its own if it failed, or if it gives the reward."""
        self._require_known({group.prompt.source for group in groups})
        attempts = {
            sample.id: Attempt(group.prompt.text, sample.completion, group.prompt.row, group.prompt.source)
            for group in groups
            for sample in group.samples
            if not sample.grade.error and not isinstance(self._settings[group.prompt.source], PlayedSettings)
        }
        grades, notes = dict(zip(attempts, self.grade(list(attempts.values())), strict=True)), {}
        for source, sample in ((group.prompt.source, sample) for group in groups for sample in group.samples):
            grade = grades.get(sample.id) or self._named(sample.grade, source)
            exclude = grade.error and (self._settings[source].on_error == "exclude" or not sample.num_trained)
            notes[sample.id] = Annotation(grade=grade, weight=0.0 if exclude else None)
        return notes

    def require_code(self, digest: str | None) -> None:
        if digest != self.code_digest:
            self.close()
            raise PawlError(EDITED)

    def close(self) -> None:
        self._stack.close()

    def _require_known(self, sources: set[str]) -> None:
        if unknown := sources - set(self._settings):
            raise PawlError(f"These samples are from data.{min(unknown)}, which the recipe no longer has.")

    def _named(self, grade: Grade, source: str) -> Grade:
        """Beside other environments a plain reward is a component too, or it would be lost where they count."""
        if self._is_mixed and not grade.components and grade.error is None:
            return replace(grade, components={environment_name(self._settings[source]): grade.reward})
        return grade
