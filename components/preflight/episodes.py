"""Plays the first turn of episodes with a made-up reply, and measures the prompts that the model will really get."""

import json
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from pawl.components.config.derived import episodic_environments, is_episodic
from pawl.components.config.episodes import ClassSettings, MultiTurnSettings
from pawl.components.core.files import digest_of
from pawl.components.data.dataset import Dataset, Part
from pawl.components.data.token_stats import TokenStats, token_stats
from pawl.components.engines.base import Completion, Engine, Request
from pawl.components.errors import InputError
from pawl.components.preflight.rewards import Trial, certain_error, prompts_of, spread_indices
from pawl.components.records import Group, Prompt
from pawl.components.rewards.identity import environment_name
from pawl.components.rollout.episode_scheduler import build_episode_scheduler
from pawl.components.rollout.generation import roll_out
from pawl.components.runs.inputs import Inputs

_REPLY = "42"
_BATCH_SIZE = 8
_SECONDS = 15  # For each dataset, after which no further episodes are begun.
_TIMEOUT_SECONDS = 60.0  # For one episode.
_SAMPLED_ROWS = 16  # Few, since an agent may call services that cost money.


@dataclass(frozen=True)
class FirstPrompt:
    """The first prompt of a row's episode."""

    prompt: Prompt
    token_ids: tuple[int, ...]


class _OneReply:
    """A stand-in for an engine that gives the same reply to every request. It has only what `roll_out` uses."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self._token_ids, self._waiting = np.array(token_ids, dtype=np.int32), dict[Hashable, Request]()

    @property
    def is_busy(self) -> bool:
        return bool(self._waiting)

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self._waiting |= requests

    def step(self) -> dict[Hashable, Completion]:
        waiting, self._waiting = self._waiting, {}
        replies = {name: self._token_ids[-request.max_new_tokens :] for name, request in waiting.items()}
        return {
            name: Completion(ids, np.zeros(len(ids), dtype=np.float32), np.zeros_like(ids), "stop")
            for name, ids in replies.items()
        }


def try_episodes(inputs: Inputs, parts: Sequence[Part], max_rows: int) -> Iterator[tuple[Trial, list[FirstPrompt]]]:
    """Yield the trial and first prompts of each dataset that has episodes. Raises `InputError` for broken episodes.

    NeMo Gym's episodes are played by its servers, which need a real policy.
    """
    used = {source: x for source, x in episodic_environments(inputs.recipe).items() if x.type != "nemo_gym"}
    if not (parts := [part for part in parts if part.source in used]):
        return
    rollout = inputs.recipe.rollout
    limits = replace(rollout.episodes, max_turns=1, retries=0, timeout=min(rollout.episodes.timeout, _TIMEOUT_SECONDS))
    recipe = replace(inputs.recipe, rollout=replace(rollout, episodes=limits, endpoint=None))
    reply = [*inputs.tokenizer.encode(_REPLY, add_special_tokens=False), *inputs.model.stop_token_ids[:1]]
    engine, spec = cast(Engine, _OneReply(reply)), replace(inputs.rollout_spec(), samples_per_prompt=1)
    decode = partial(inputs.tokenizer.decode, skip_special_tokens=True)
    episode_scheduler = build_episode_scheduler(recipe, inputs.model, inputs.train.renderer, inputs.episode_code)
    assert episode_scheduler is not None
    with closing(episode_scheduler):
        for part in parts:
            indices, groups = _indices_to_play(inputs, part)[:max_rows], list[Group]()
            deadline = time.monotonic() + _SECONDS
            while len(groups) < len(indices) and time.monotonic() < deadline:
                prompts = prompts_of(part, indices[len(groups) : len(groups) + _BATCH_SIZE])
                groups += (played := roll_out(engine, prompts, spec, decode, episode_scheduler))
                _refuse_broken(part, played)
            yield _trial(part, groups), [_first_prompt(group) for group in groups if group.samples[0].num_trained]


def _indices_to_play(inputs: Inputs, part: Part) -> Sequence[int]:
    """Return which rows to play: all of a training set whose class may write each prompt itself, or else a few."""
    if isinstance(part.encoder.environment, ClassSettings) and part in inputs.train.parts:
        return range(len(part.usable))
    return spread_indices(part, _SAMPLED_ROWS)


def _first_prompt(group: Group) -> FirstPrompt:
    (sample,) = group.samples
    return FirstPrompt(group.prompt, tuple(sample.token_ids[: sample.loss_mask.argmax()].tolist()))


def _refuse_broken(part: Part, groups: Sequence[Group]) -> None:
    for group in groups:
        (sample,) = group.samples
        error = certain_error([sample.grade], [_REPLY if sample.num_trained else ""], group.prompt.row)
        # Once the reply was given, only these errors are sure not to be caused by its being made up.
        if error and (not sample.num_trained or "KeyError" in error or "must " in error):
            raise InputError(f"{part.table.where(group.prompt.row_index)}: {error}")


def _trial(part: Part, groups: Sequence[Group]) -> Trial:
    name, notes = environment_name(part.encoder.environment), []
    unprompted = [group for group in groups if not group.samples[0].num_trained]
    if unprompted:
        where, grade = part.table.where(unprompted[0].prompt.row_index), unprompted[0].samples[0].grade
        if len(unprompted) == len(groups) and not (grade.transient or grade.timed_out):
            raise InputError(f"{where}: {grade.error}. No episode of {name} got as far as its first prompt.")
        count = f"{len(unprompted)} of {len(groups)}"
        notes.append(f"{count} episodes failed before their first prompt. {where}: {grade.error}")
    first = next((group for group in groups if group.samples[0].num_trained), None)
    if first is None or not isinstance(part.encoder.environment, MultiTurnSettings):
        return Trial(part.source, part.table.name, notes=notes)
    where, grade = part.table.where(first.prompt.row_index), first.samples[0].grade
    if grade.error:
        notes.append(f"{name} failed on the made-up reply {_REPLY!r}. {where}: {grade.error}")
    return Trial(part.source, where, _REPLY, grade, frozenset(grade.components), frozenset(grade.logged), notes)


def first_prompt_stats(
    inputs: Inputs, whole: TokenStats, first_prompts: Mapping[str, Sequence[FirstPrompt]]
) -> dict[str, Any]:
    """Return the statistics of the training prompts. Lengths and tokens cover the `measured_rows` only.

    An episode may hide part of its row from the model, so two rows are duplicates only if they are wholly equal.
    """
    lengths, duplicates, example = list[int](), 0, list[list[dict[str, Any]]]()
    for part in (part for part in inputs.train.parts if len(part.usable)):
        played = first_prompts.get(part.source, ())
        part_lengths = [len(x.token_ids) for x in played]
        if part.encoder.kind == "task":
            rows = (json.dumps(part.table[int(index)], sort_keys=True, default=repr) for index in part.usable)
            duplicates += len(part.usable) - len(set(map(digest_of, rows)))
        else:
            counted = whole if len(inputs.train.parts) == 1 else token_stats(Dataset([part], str))
            duplicates += counted.duplicates
            # A grader's tools are the same for each row, so most templates add as many tokens to each.
            added = {len(x.token_ids) - len(x.prompt.token_ids) for x in played}
            if len(added) == 1 or not is_episodic(part.encoder.environment):
                part_lengths = (counted.lengths + sum(added)).tolist()
        lengths += part_lengths
        if played and not example:
            text = inputs.tokenizer.decode(list(played[0].token_ids), clean_up_tokenization_spaces=False)
            example = [[{"text": text, "trained": False}]]
    metrics = {"measured_rows": len(lengths), "train_tokens": sum(lengths), "duplicate_rows": duplicates}
    spread = replace(whole, lengths=np.array(lengths)).length_metrics() if lengths else {}
    return metrics | {"lengths": spread, "example": example}
