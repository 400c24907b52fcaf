"""Try a recipe's reward on completions that already exist."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from pawl.components.data.columns import Columns, optional
from pawl.components.data.shapes import has_prompt, read_answer, read_prompt
from pawl.components.data.spool import Table
from pawl.components.data.tables import read_table
from pawl.components.environments.base import Attempt
from pawl.components.environments.grader import Grader
from pawl.components.environments.identity import graders
from pawl.components.environments.row_checks import check_row
from pawl.components.errors import InputError
from pawl.components.recipe.data import EnvironmentSettings
from pawl.components.recipe.data_rules import environments, has_rewards
from pawl.components.recipe.episodes import PlayedSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Row
from pawl.pipelines.recipe_source import RecipeSource, resolve_recipe

_ROWS_AT_ONCE = 256


def score(recipe: RecipeSource, file: str | os.PathLike[str], *overrides: str) -> list[Row]:
    """Each row of the file, in order, with its `reward`. A failed grading has reward 0 and an `error`."""
    return list(scored_rows(recipe, file, overrides))


def scored_rows(recipe: RecipeSource, file: str | os.PathLike[str], overrides: Sequence[str]) -> Iterator[Row]:
    resolved = resolve_recipe(recipe, overrides)
    if not has_rewards(resolved):
        raise InputError(f"this {resolved.algorithm.type} recipe has no reward to score with")
    if not graders(resolved):
        raise InputError(_only_when_played(next(iter(environments(resolved).values()))))
    sources = resolved.data.sources()
    table = read_table(Path(file), Columns.of(next(iter(sources.values()))))
    for _ in _attempts(resolved, table):  # Every row is checked before the first is graded.
        pass
    attempts = _attempts(resolved, table)
    with Grader(resolved) as grader:
        while some := list(islice(attempts, _ROWS_AT_ONCE)):
            for attempt, grade in zip(some, grader.grade(some), strict=True):
                # A file that was scored before must not keep the verdict of that time.
                row = {key: value for key, value in attempt.row.items() if key not in ("components", "error")}
                extras = {"components": grade.components, "error": grade.error}
                yield row | {"reward": grade.reward} | {key: value for key, value in extras.items() if value}


def _attempts(recipe: Recipe, table: Table) -> Iterator[Attempt]:
    """Rows are read and graded like the training rows. In a mixture, a row's `source` says which of them."""
    sources, graded_by = recipe.data.sources(), environments(recipe)
    first, *others = recipe.data.sources("train")
    is_mixed = any(
        (graded_by[x], sources[x].row_settings()) != (graded_by[first], sources[first].row_settings()) for x in others
    )
    for index, row in enumerate(table):
        try:
            source = row.get("source") if is_mixed else first
            if not isinstance(source, str) or source not in sources:
                raise ValueError(f'the datasets are graded differently, so it needs a "source": {" or ".join(sources)}')
            yield _attempt(row, source, Columns.of(sources[source]), graded_by[source])
        except ValueError as error:
            raise InputError(f"{table.where(index)}: {error}") from None


def _attempt(row: Row, source: str, columns: Columns, environment: EnvironmentSettings) -> Attempt:
    if isinstance(environment, PlayedSettings):
        raise ValueError(_only_when_played(environment))
    completion = optional(row, ("completion",))
    if not isinstance(completion, str):
        raise ValueError('the row needs text as its "completion"')
    if environment.type == "math":
        read_answer(row, columns)
    check_row(row, environment)
    needs_prompt = environment.type in ("reward_model", "judge") or has_prompt(row, columns)
    return Attempt(read_prompt(row, columns).prompt_text() if needs_prompt else "", completion, row, source)


def _only_when_played(environment: EnvironmentSettings) -> str:
    return (
        f"environment.type {environment.type} gives its reward while an episode is played, so it cannot score a"
        " finished completion. To play episodes without training, use pawl eval."
    )
