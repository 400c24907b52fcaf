"""Grading of existing completions with a recipe's reward: those of a file, or a run's stored samples."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from pawl.components.chat.rendering import Renderer
from pawl.components.config.data import EnvironmentSettings
from pawl.components.config.derived import environments, has_rewards
from pawl.components.config.episodes import MultiTurnSettings
from pawl.components.config.schema import Recipe
from pawl.components.data.decimal_marks import settle_decimal_marks
from pawl.components.data.tables import read_table
from pawl.components.errors import InputError, RowError
from pawl.components.metrics.reward_comparison import RewardComparison
from pawl.components.recipe.overrides import Override, override_texts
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
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.runs.stored_rollouts import Steps
from pawl.pipelines.commands.rescore import rescored_rows
from pawl.pipelines.commands.rollouts import find_samples
from pawl.pipelines.launch.recipe_source import RecipeSource, resolve_recipe

_ROWS_AT_ONCE = 256
_OVERRIDE = re.compile(r"[a-z_]+(\.[\w-]+)+=|environment=")
# Besides Pawl's two finish reasons, these include the names in logs of OpenAI's and Anthropic's APIs.
_FINISH_REASONS: dict[str, FinishReason] = {"length": "length", "max_tokens": "length"}
_FINISH_REASONS |= dict.fromkeys(("stop", "tool_calls", "tool_use", "end_turn", "stop_sequence"), "stop")


class ScoredRows(list[Row]):
    """The rows that `score` returns. For a run's samples, `summary` compares the new reward with the stored one."""

    summary: dict[str, Any] | None = None


def score(
    recipe: RecipeSource,
    file: os.PathLike[str] | Override | None = None,
    *overrides: Override,
    steps: Steps = None,
    held_out: bool = False,
) -> ScoredRows:
    """Return the file's rows in order, each with its `reward`: 0 if grading failed, None if it does not apply.

    `file` may be a run or one of its files of rollouts, whose samples `steps` and `held_out` choose. Each then also
    has its `old_reward`. To use the run's own recipe, give the run first, followed by the overrides.
    """
    rows, comparison = scored_rows(recipe, file, overrides, steps, held_out)
    scored = ScoredRows(rows)
    scored.summary = comparison.summary() if comparison else None
    return scored


def scored_rows(
    recipe: RecipeSource,
    file: os.PathLike[str] | Override | None,
    overrides: Sequence[Override],
    steps: Steps,
    held_out: bool,
) -> tuple[Iterator[Row], RewardComparison | None]:
    """Return an iterator over the rows of `score`, and for a run the comparison, which is whole once that has ended."""
    if isinstance(file, Mapping) or (isinstance(file, str) and _OVERRIDE.match(file) and not os.path.exists(file)):  # noqa: PTH110 (any text)
        overrides = (file, *overrides)
        file = None
    own, texts = find_samples(recipe, steps, held_out), override_texts(overrides)
    source = stored_recipe(own.directory) if own else recipe
    if samples := (own if file is None else find_samples(file, steps, held_out)):
        comparison = RewardComparison()
        return rescored_rows(None if file is None else source, samples, texts, comparison), comparison
    if file is None:
        raise InputError(f"{recipe!s:.200} is not a run. After a recipe, name a file of completions or a run.")
    if steps is not None or held_out:
        raise InputError(f"--steps and --held-out choose among a run's samples, and {file} is not a run")
    return _file_rows(source, file, texts), None


def _file_rows(recipe: RecipeSource, file: str | os.PathLike[str], overrides: Sequence[str]) -> Iterator[Row]:
    resolved = resolve_recipe(recipe, overrides)
    if not has_rewards(resolved):
        raise InputError(f"this {resolved.algorithm.type} recipe has no reward to score with")
    if not graders(resolved):
        raise InputError(_only_when_played(next(iter(environments(resolved).values()))))
    sources = resolved.data.sources()
    table = read_table(Path(file), Columns.of(next(iter(sources.values()))))
    if maths := [name for name, used in environments(resolved).items() if used.spec.reads_answer]:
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
