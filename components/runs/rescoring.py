"""Grading a run's stored samples again, through the code that graded them in training."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np

from pawl.components.config.data import DataSource, EnvironmentSettings, Role
from pawl.components.config.derived import environments
from pawl.components.config.episodes import MultiTurnSettings
from pawl.components.config.schema import Recipe
from pawl.components.data.decimal_marks import settle_decimal_marks
from pawl.components.errors import InputError
from pawl.components.metrics.sample_scores import correct_components
from pawl.components.metrics.summary import rollout_row, usual_version, validation_rows
from pawl.components.records import WEIGHT_VERSION, EpisodeRecord, Grade, Group, Prompt, Row, Sample
from pawl.components.rewards.functions.arguments import require_arguments
from pawl.components.rewards.grader import Grader
from pawl.components.rewards.identity import graders
from pawl.components.rows.columns import Columns
from pawl.components.rows.messages import SYSTEM_ROLES
from pawl.components.rows.shapes import framed, has_prompt
from pawl.components.runs.stored_rollouts import StepRollouts, sampled_spans

_SAMPLE_KEYS = ("step", "id", "group_id", "source", "row", "prompt", "completion", "finish_reason", "length")
_GRADE_KEYS = ("reward", "components", "logged", "error")


def rescored(steps: Iterable[StepRollouts], rewards: Recipe, tokenizer: Any) -> Iterator[list[Row]]:
    """Yield each group's samples with their stored grades as `old_*`, beside those that the `rewards` recipe gives.

    Groups of a dataset that the recipe grades only while an episode is played, or not at all, are left out.
    """
    for (sampler, tables), alike in groupby(steps, key=lambda stored: (stored.recipe, stored.tables)):
        recipe = _with_rewards(sampler, rewards, tables.keys())
        with Grader(recipe, tokenizer) as grader:
            for key, table in tables.items():
                columns = Columns.of(recipe.data.sources()[key])
                require_arguments(grader.bindings(key), enumerate(table), columns, table.where)
                if environments(recipe)[key].spec.reads_answer:
                    settle_decimal_marks(table, columns)
            for stored in alike:
                yield from _rescored_step(stored, recipe, grader, tokenizer)


def can_rescore(environment: EnvironmentSettings) -> bool:
    return environment.spec.gives_reward and not isinstance(environment, MultiTurnSettings)


def _rescored_step(stored: StepRollouts, recipe: Recipe, grader: Grader, tokenizer: Any) -> Iterator[list[Row]]:
    used = environments(recipe)
    stored = replace(stored, groups=[lines for lines in stored.groups if can_rescore(used[lines[0]["source"]])])
    groups = [_group(stored, lines) for lines in stored.groups]
    _require_tokenizer(groups, tokenizer)
    _require_gradable(stored, groups, recipe)
    notes = grader.annotate(groups)
    groups = [group.annotated(notes) for group in groups]
    if stored.held_out:
        graded = validation_rows(groups, correct_components(recipe), ())
    else:
        graded = [rollout_row(group, sample) for group in groups for sample in group.samples]
    pairs = zip(stored.joined(tokens=False), graded, strict=True)
    for group in groups:
        yield [_side_by_side(*next(pairs)) for _ in group.samples]


def _side_by_side(old: Row, new: Row) -> Row:
    line = {key: old[key] for key in _SAMPLE_KEYS}
    for key in _GRADE_KEYS:
        absent: Row | None = {} if key == "logged" else None
        line |= {f"old_{key}": old.get(key, absent), key: new.get(key, absent)}
    return line | {key: value for key, value in old.items() if key.startswith("row.")}


def _with_rewards(run: Recipe, rewards: Recipe, needed: Collection[str]) -> Recipe:
    """Return the run's recipe, in which each dataset is graded as the `rewards` recipe grades it."""
    used, theirs = environments(rewards), rewards.data.sources()

    def graded(role: Role, key: str, source: DataSource) -> DataSource:
        keys = list(rewards.data.stated(role) or rewards.data.stated("train"))
        ways = [(used[x], theirs[x].answer_key) for x in keys]
        is_mixed = key in needed and any(way != ways[0] for way in ways)
        if is_mixed and keys != list(run.data.stated(role)):
            problem = f"the recipe grades {', '.join(keys)} in different ways, and the run has other datasets"
            raise InputError(problem, key=f"data.{role}", hint="List the same datasets, or give them one reward.")
        environment, answer_key = ways[keys.index(key) if key in keys else 0]
        return replace(source, environment=environment, answer_key=answer_key or source.answer_key)

    def datasets(role: Role) -> Any:
        sources = tuple(graded(role, key, source) for key, source in run.data.stated(role).items())
        return sources if isinstance(getattr(run.data, role), tuple) else next(iter(sources), None)

    return replace(run, data=replace(run.data, train=datasets("train"), validation=datasets("validation")))


def _group(stored: StepRollouts, lines: list[Row]) -> Group:
    first, version = lines[0], usual_version(stored.step, stored.held_out)
    row, source, opening = stored.row(first), stored.recipe.data.sources()[first["source"]], None
    if "messages" in first:  # Only their number matters, as it says where an episode's own turns begin.
        messages, is_given = framed(stored.conversation(first), source).messages, has_prompt(row, Columns.of(source))
        opening = [message for message in messages if is_given or message["role"] in SYSTEM_ROLES]
    prompt = Prompt(first["group_id"], first["row"], first["prompt"], row, (), first["source"], opening)
    return Group(prompt, tuple(_sample(line, line.get("policy_version", version)) for line in lines))


def _sample(line: Row, version: int) -> Sample:
    token_ids = np.array(line["token_ids"], dtype=np.int32)
    mask = np.zeros(len(token_ids), dtype=bool)
    for start, end in sampled_spans(line):
        mask[start:end] = True
    is_unfinished = (line["error"] or "").startswith("the episode failed")  # No reward sees such an episode.
    return Sample(
        line["id"],
        line["group_id"],
        token_ids,
        mask,
        {WEIGHT_VERSION: np.full(len(token_ids), version)},
        completion=line["completion"],
        finish_reason=line["finish_reason"],
        grade=Grade(error=line["error"], transient=line.get("masked", False)) if is_unfinished else Grade(),
        episode=EpisodeRecord(line["messages"]) if "messages" in line else None,
    )


def _require_tokenizer(groups: list[Group], tokenizer: Any) -> None:
    for sample in (group.samples[0] for group in groups if not group.samples[0].episode):
        if tokenizer.decode(sample.token_ids[sample.loss_mask].tolist(), skip_special_tokens=True) != sample.completion:
            raise InputError("its tokenizer is not the one that the run sampled with", key="model.name")


def _require_gradable(stored: StepRollouts, groups: list[Group], recipe: Recipe) -> None:
    """Refuse rows that lack what the new reward needs, as a run with that reward would."""
    used, sources = graders(recipe), recipe.data.sources()
    for prompt in (group.prompt for group in groups):
        columns, where = Columns.of(sources[prompt.source]), stored.tables[prompt.source].where
        try:
            used[prompt.source].check_row(prompt.row, columns)
        except ValueError as error:
            raise InputError(f"{where(prompt.row_index)}: {error}") from None
