"""Grading of existing completions with a recipe's reward."""

import os
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path

from pawl.components.chat.rendering import Renderer
from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.derived import environments, has_rewards
from pawl.components.config.episodes import MultiTurnSettings
from pawl.components.config.schema import Recipe
from pawl.components.data.decimal_marks import settle_decimal_marks
from pawl.components.data.tables import read_table
from pawl.components.errors import InputError, RowError
from pawl.components.records import FinishReason, Row
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.functions.arguments import require_arguments
from pawl.components.rewards.grader import AttemptReader, Grader, policy_tokenizer
from pawl.components.rewards.identity import graders
from pawl.components.rewards.maths.expected_answer import MARK_COLUMN
from pawl.components.rows.columns import Columns, optional
from pawl.components.rows.messages import read_messages
from pawl.components.rows.row_store import Table
from pawl.components.rows.shapes import framed, has_prompt, read_prompt
from pawl.pipelines.launch.recipe_source import RecipeSource, resolve_recipe

_ROWS_AT_ONCE = 256
# Besides Pawl's two finish reasons, these include the names in logs of OpenAI's and Anthropic's APIs.
_FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "max_tokens": "length"}
_FINISH_REASONS |= dict.fromkeys(("stop", "tool_calls", "tool_use", "end_turn", "stop_sequence"), "stop")


def score(recipe: RecipeSource, file: str | os.PathLike[str], *overrides: str) -> list[Row]:
    """Return the file's rows in order, each with its `reward`: 0 if grading failed, None if it does not apply."""
    return list(scored_rows(recipe, file, overrides))


def scored_rows(recipe: RecipeSource, file: str | os.PathLike[str], overrides: Sequence[str]) -> Iterator[Row]:
    """Yield the rows that `score` returns, as soon as they are graded."""
    resolved = resolve_recipe(recipe, overrides)
    if not has_rewards(resolved):
        raise InputError(f"this {resolved.algorithm.type} recipe has no reward to score with")
    if not graders(resolved):
        raise InputError(_only_when_played(next(iter(environments(resolved).values()))))
    sources = resolved.data.sources()
    table = read_table(Path(file), Columns.of(next(iter(sources.values()))))
    if maths := [name for name, used in environments(resolved).items() if used.type == "math"]:
        settle_decimal_marks(table, Columns.of(sources[maths[0]]))
    for _ in _attempts(resolved, table):  # Every row is checked before the first is graded.
        pass
    with Grader(resolved) as grader:
        for name, source in sources.items():
            rows = ((index, x.row) for index, x in enumerate(_attempts(resolved, table)) if x.source == name)
            if bindings := grader.bindings(name):
                require_arguments(bindings, rows, Columns.of(source), table.where)
        attempts = _as_sampled(resolved, _attempts(resolved, table), grader)
        while batch := list(islice(attempts, _ROWS_AT_ONCE)):
            for attempt, grade in zip(batch, grader.grade(batch), strict=True):
                # A file that was scored before must not keep its old results.
                row = {key: value for key, value in attempt.row.items() if key not in ("components", "logged", "error")}
                row.pop(MARK_COLUMN, None)
                logged = {**grade.logged, **grade.remarks}
                extras = {"components": grade.components, "logged": logged, "error": grade.error}
                row["reward"] = grade.reward if grade.applies else None
                yield row | {key: value for key, value in extras.items() if value}


def _as_sampled(recipe: Recipe, attempts: Iterator[Attempt], grader: Grader) -> Iterator[Attempt]:
    """Read each completion as a run would, with the model's chat template, which may open a reasoning block."""
    sources = recipe.data.sources()
    try:
        renderer = Renderer(policy_tokenizer(recipe), recipe.model.chat_template_kwargs)
    except InputError:  # A reward can be tried before there is a model, unless it reads tokens.
        needs_tokens = {name for name in sources if any(x.reads_tokens for x in grader.bindings(name))}
        for attempt in attempts:
            if attempt.source in needs_tokens and not attempt.completion_ids:
                raise
            yield attempt
        return
    reader = AttemptReader(renderer.tokenizer)
    for attempt in attempts:
        source = sources[attempt.source]
        try:
            prompt_ids = renderer.token_ids(framed(read_prompt(attempt.row, Columns.of(source)), source), True)
        except ValueError:  # Such as a row without a prompt, or with images.
            prompt_ids = []
        yield reader.of_text(attempt, prompt_ids)


def _attempts(recipe: Recipe, table: Table) -> Iterator[Attempt]:
    """Yield each row as an attempt, read like a training row. In a mixture, its `source` names the dataset."""
    sources, graded_by = recipe.data.sources(), environments(recipe)
    first, *others = recipe.data.sources("train")
    is_mixed = any(
        (graded_by[x], sources[x].row_settings()) != (graded_by[first], sources[first].row_settings()) for x in others
    )
    for index, row in enumerate(table):
        try:
            source = row.get("source") if is_mixed else first
            if not isinstance(source, str) or source not in sources:
                raise RowError(f'the datasets are graded differently, so it needs a "source": {" or ".join(sources)}')
            yield _attempt(row, source, Columns.of(sources[source]), graded_by[source])
        except ValueError as error:
            raise InputError(f"{table.where(index)}: {error}") from None


def _attempt(row: Row, source: str, columns: Columns, environment: EnvironmentSettings) -> Attempt:
    if isinstance(environment, MultiTurnSettings):
        raise RowError(_only_when_played(environment))
    completion = optional(row, ("completion",))
    turns = read_messages(completion, "completion") if isinstance(completion, list) else []
    completion = turns[-1]["content"] if turns else completion
    if not isinstance(completion, str):
        raise RowError('the row needs text or messages as its "completion"')
    ids, ending = row.get("completion_ids") or [], row.get("finish_reason") or "stop"
    if not isinstance(ending, str) or ending not in _FINISH_REASONS:
        raise RowError(f'"finish_reason" must be "stop" or "length", not {ending!r:.60}')
    finish_reason = _FINISH_REASONS[ending]
    if not isinstance(ids, list) or not all(type(id) is int for id in ids):
        raise RowError('"completion_ids" must be a list of token ids')
    environment.check_row(row, columns)
    needs_prompt = environment.spec.reads_prompt or has_prompt(row, columns)
    prompt = read_prompt(row, columns).prompt_text() if needs_prompt else ""
    return Attempt(prompt, completion, row, source, completion_ids=ids, finish_reason=finish_reason, turns=turns)


def _only_when_played(environment: EnvironmentSettings) -> str:
    return (
        f"environment.type {environment.type} gives its reward while an episode is played, so it cannot score a"
        " finished completion. To play episodes without training, use pawl eval."
    )
