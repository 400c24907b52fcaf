"""Try a recipe's reward on completions that already exist."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from pawl.components.data.columns import Columns
from pawl.components.data.tables import Table, read_table
from pawl.components.environments.base import Attempt
from pawl.components.environments.grader import Grader
from pawl.components.errors import InputError
from pawl.components.recipe.data import MathSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Row
from pawl.pipelines.recipe_source import RecipeSource, resolve_recipe

_ROWS_AT_ONCE = 256


def score(recipe: RecipeSource, file: str | os.PathLike[str], *overrides: str) -> list[Row]:
    """Each row of the file, in order, with its `reward`. A failed grading has reward 0 and an `error`."""
    return list(scored_rows(recipe, file, overrides))


def scored_rows(recipe: RecipeSource, file: str | os.PathLike[str], overrides: Sequence[str]) -> Iterator[Row]:
    resolved, table = resolve_recipe(recipe, overrides), read_table(Path(file))
    attempts = iter([_attempt(resolved, table, index) for index in range(len(table))])
    with Grader(resolved) as grader:
        while some := list(islice(attempts, _ROWS_AT_ONCE)):
            for attempt, grade in zip(some, grader.grade(some), strict=True):
                # A file that was scored before must not keep the verdict of that time.
                row = {key: value for key, value in attempt.row.items() if key not in ("components", "error")}
                extras = {"components": grade.components, "error": grade.error}
                yield row | {"reward": grade.reward} | {key: value for key, value in extras.items() if value}


def _attempt(recipe: Recipe, table: Table, index: int) -> Attempt:
    row, columns = table[index], Columns(recipe.data.prompt_key, recipe.data.answer_key)
    try:
        if not isinstance(row.get("completion"), str):
            raise ValueError('the row needs text as its "completion"')
        if isinstance(recipe.environment, MathSettings):
            columns.answer(row)
        return Attempt(columns.prompt_text(row) if columns.has_prompt(row) else "", row["completion"], row)
    except ValueError as error:
        raise InputError(f"{table.where(index)}: {error}") from None
