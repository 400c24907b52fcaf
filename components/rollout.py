"""From prompts to groups of samples, through any engine."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from pawl.components.engines.base import Completion, Engine, Request
from pawl.components.records import SAMPLER_LOGPROBS, WEIGHT_VERSION, Group, Prompt, Sample, Sampling
from pawl.components.seeds import derive_seed

if TYPE_CHECKING:
    from pawl.components.episodes.director import Director
    from pawl.components.models.files import ModelInfo
    from pawl.components.recipe.schema import Recipe

_IDLE_SECONDS = 0.05


@dataclass(frozen=True)
class RolloutSpec:
    """Everything besides the prompts and the weights that decides what is sampled."""

    seed: int
    samples_per_prompt: int
    max_new_tokens: int
    max_length: int
    sampling: Sampling
    stop_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    episodes: str | None = None  # A hash of their code and limits.


def spec_of(recipe: "Recipe", model: "ModelInfo", held_out: bool = False, episodes: str | None = None) -> RolloutSpec:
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
    )


@dataclass(frozen=True)
class Slot:
    """A sample that is to be made."""

    prompt: Prompt
    index: int
    spec: RolloutSpec
    retries: int = 0


class Rollouts:
    """Samples in the making. A single turn goes straight to the engine, and an episode through the director.

    `decode` gives the text that graders read. Training uses the sampled ids and never that text.
    """

    def __init__(self, engine: Engine, decode: Callable[[list[int]], str], director: "Director | None" = None) -> None:
        self.engine, self._decode, self._director = engine, decode, director
        self._single: dict[Hashable, Slot] = {}

    @property
    def is_busy(self) -> bool:
        return self.engine.is_busy or bool(self._director and self._director.is_busy)

    def begin(self, slots: Mapping[Hashable, Slot]) -> None:
        single = {name: slot for name, slot in slots.items() if slot.prompt.opening is None}
        self.engine.submit({name: request_for(x.prompt, x.index, x.spec) for name, x in single.items()})
        self._single |= single
        for name in (name for name in slots if name not in single):
            assert self._director is not None
            self._director.begin(name, slots[name])

    def step(self, serves: bool = False) -> dict[Hashable, Sample]:
        """Returns those that have finished. If it `serves`, the endpoint takes requests that belong to no episode."""
        director, finished = self._director, {}
        if director and (turns := director.poll(0 if self.engine.is_busy else _IDLE_SECONDS, serves)):
            self.engine.submit(turns)
        for name, completion in self.engine.step().items():
            if slot := self._single.pop(name, None):
                finished[name] = sample_of(slot.prompt, slot.index, completion, self._decode)
            elif director:
                director.deliver(name, completion)
        return finished | (director.take_finished() if director else {})

    def commit_weights(self, version: int) -> None:
        self.engine.commit_weights(version)
        if self._director:
            self._director.version = version
            self._director.drop_caches()

    def sleep(self) -> None:
        if self._director:
            self._director.drop_caches()
        self.engine.sleep()


def roll_out(
    engine: Engine,
    prompts: Sequence[Prompt],
    spec: RolloutSpec,
    decode: Callable[[list[int]], str],
    director: "Director | None" = None,
) -> list[Group]:
    rollouts, indices = Rollouts(engine, decode, director), range(spec.samples_per_prompt)
    rollouts.begin({(place, index): Slot(x, index, spec) for place, x in enumerate(prompts) for index in indices})
    samples: dict[Hashable, Sample] = {}
    while rollouts.is_busy:
        samples |= rollouts.step(serves=len(samples) < len(prompts) * len(indices))
    return [Group(x, tuple(samples[place, index] for index in indices)) for place, x in enumerate(prompts)]


def request_for(prompt: Prompt, index: int, spec: RolloutSpec) -> Request:
    return Request(
        prompt.token_ids,
        derive_seed(spec.seed, prompt.draw, index),
        min(spec.max_new_tokens, spec.max_length - len(prompt.token_ids)),
        spec.sampling,
        frozenset(spec.stop_token_ids),
        spec.stop_strings,
        media=prompt.media,
    )


def sample_of(prompt: Prompt, index: int, completion: Completion, decode: Callable[[list[int]], str]) -> Sample:
    def after_prompt(values: np.ndarray) -> np.ndarray:
        return np.pad(values, (len(prompt.token_ids), 0))

    return Sample(
        id=f"{prompt.draw}-{index}",
        group_id=prompt.draw,
        token_ids=np.concatenate([np.array(prompt.token_ids, dtype=np.int32), completion.token_ids]),
        loss_mask=after_prompt(np.ones(len(completion.token_ids), dtype=bool)),
        columns={
            SAMPLER_LOGPROBS: after_prompt(completion.logprobs),
            WEIGHT_VERSION: after_prompt(completion.weight_versions),
        },
        media=prompt.media,
        completion=decode(completion.token_ids.tolist()),
        finish_reason=completion.finish_reason,
    )
