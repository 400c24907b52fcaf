"""Turns prompts into groups of samples, through any engine."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from pawl.components.core.seeds import derive_seed
from pawl.components.engines.base import Completion, Engine, Request
from pawl.components.records import (
    SAMPLER_LOGPROBS,
    WEIGHT_VERSION,
    Group,
    Prompt,
    RolloutSpec,
    Sample,
    Slot,
    extended_routes,
)

if TYPE_CHECKING:
    from pawl.components.config.schema import Recipe
    from pawl.components.models.files import ModelInfo
    from pawl.components.rollout.episode_scheduler import EpisodeScheduler

_IDLE_SECONDS = 0.05


def rollout_spec_of(
    recipe: "Recipe", model: "ModelInfo", held_out: bool = False, episodes: str | None = None
) -> RolloutSpec:
    """Return the sampling settings of training rollouts, or with `held_out` those of validation."""
    rollout = recipe.rollout
    settings = recipe.validation if held_out else rollout
    return RolloutSpec(
        seed=derive_seed(recipe.seed, "validation" if held_out else "train"),
        samples_per_prompt=settings.samples_per_prompt,
        max_new_tokens=settings.max_new_tokens or rollout.max_new_tokens,
        max_length=model.max_length,
        sampling=settings.sampling,
        stop_token_ids=(*model.stop_token_ids, *rollout.stop_token_ids),
        stop_strings=rollout.stop_strings,
        episodes=episodes,
        records_routes=recipe.model.router_replay and not held_out,
    )


class Rollouts:
    """The samples in progress. A single turn goes straight to the engine, and an episode through the scheduler.

    `decode` gives the text that graders read. Training uses the sampled ids and never that text.
    """

    def __init__(
        self, engine: Engine, decode: Callable[[list[int]], str], episode_scheduler: "EpisodeScheduler | None" = None
    ) -> None:
        self.engine, self._decode, self._episode_scheduler = engine, decode, episode_scheduler
        self._single_turn: dict[Hashable, Slot] = {}

    @property
    def is_busy(self) -> bool:
        return self.engine.is_busy or bool(self._episode_scheduler and self._episode_scheduler.is_busy)

    def begin(self, slots: Mapping[Hashable, Slot]) -> None:
        single = {name: slot for name, slot in slots.items() if slot.prompt.initial_messages is None}
        self.engine.submit({name: request_for(x.prompt, x.index, x.spec) for name, x in single.items()})
        self._single_turn |= single
        for name in (name for name in slots if name not in single):
            assert self._episode_scheduler is not None
            self._episode_scheduler.begin(name, slots[name])

    def step(self, serves: bool = False) -> dict[Hashable, Sample]:
        """Return the samples that have finished. With `serves`, the endpoint also answers outside clients."""
        episode_scheduler, finished = self._episode_scheduler, {}
        if episode_scheduler and (turns := episode_scheduler.poll(0 if self.engine.is_busy else _IDLE_SECONDS, serves)):
            self.engine.submit(turns)
        for name, completion in self.engine.step().items():
            if slot := self._single_turn.pop(name, None):
                finished[name] = sample_of(slot.prompt, slot.index, completion, self._decode)
            elif episode_scheduler:
                episode_scheduler.deliver(name, completion)
        return finished | (episode_scheduler.take_finished() if episode_scheduler else {})

    def commit_weights(self, version: int) -> None:
        self.engine.commit_weights(version)
        if self._episode_scheduler:
            self._episode_scheduler.version = version
            self._episode_scheduler.drop_caches()

    def sleep(self) -> None:
        if self._episode_scheduler:
            self._episode_scheduler.drop_caches()
        self.engine.sleep()


def roll_out(
    engine: Engine,
    prompts: Sequence[Prompt],
    spec: RolloutSpec,
    decode: Callable[[list[int]], str],
    episode_scheduler: "EpisodeScheduler | None" = None,
) -> list[Group]:
    """Sample a whole group for each prompt, and return the groups in order. Nothing is journalled."""
    rollouts, indices = Rollouts(engine, decode, episode_scheduler), range(spec.samples_per_prompt)
    rollouts.begin({(number, index): Slot(x, index, spec) for number, x in enumerate(prompts) for index in indices})
    samples: dict[Hashable, Sample] = {}
    while rollouts.is_busy:
        samples |= rollouts.step(serves=len(samples) < len(prompts) * len(indices))
    return [Group(x, tuple(samples[number, index] for index in indices)) for number, x in enumerate(prompts)]


def request_for(prompt: Prompt, index: int, spec: RolloutSpec) -> Request:
    return Request(
        prompt.token_ids,
        derive_seed(spec.seed, prompt.draw, index),
        min(spec.max_new_tokens, spec.max_length - len(prompt.token_ids)),
        spec.sampling,
        frozenset(spec.stop_token_ids),
        spec.stop_strings,
        media=prompt.media,
        records_routes=spec.records_routes,
    )


def sample_of(prompt: Prompt, index: int, completion: Completion, decode: Callable[[list[int]], str]) -> Sample:
    def after_prompt(values: np.ndarray) -> np.ndarray:
        return np.pad(values, (len(prompt.token_ids), 0))

    token_ids = np.concatenate([np.array(prompt.token_ids, dtype=np.int32), completion.token_ids])
    return Sample(
        id=f"{prompt.draw}-{index}",
        group_id=prompt.draw,
        token_ids=token_ids,
        loss_mask=after_prompt(np.ones(len(completion.token_ids), dtype=bool)),
        columns={
            SAMPLER_LOGPROBS: after_prompt(completion.logprobs),
            WEIGHT_VERSION: after_prompt(completion.weight_versions),
        },
        media=prompt.media,
        completion=decode(completion.token_ids.tolist()),
        finish_reason=completion.finish_reason,
        routes=None if completion.routes is None else extended_routes(None, completion.routes, len(token_ids)),
    )
