"""From prompts to groups of samples, through any engine."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from pawl.components.engines.base import Completion, Engine, Request
from pawl.components.records import SAMPLER_LOGPROBS, WEIGHT_VERSION, Group, Prompt, Sample, Sampling
from pawl.components.seeds import derive_seed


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


def roll_out(
    engine: Engine, prompts: Sequence[Prompt], spec: RolloutSpec, decode: Callable[[list[int]], str]
) -> list[Group]:
    """`decode` gives the text that graders read. Training uses the sampled ids and never that text."""
    indices = range(spec.samples_per_prompt)
    completions = iter(engine.generate([request_for(prompt, index, spec) for prompt in prompts for index in indices]))
    return [
        Group(prompt, tuple(sample_of(prompt, index, next(completions), decode) for index in indices))
        for prompt in prompts
    ]


def request_for(prompt: Prompt, index: int, spec: RolloutSpec) -> Request:
    return Request(
        prompt.token_ids,
        derive_seed(spec.seed, prompt.draw, index),
        min(spec.max_new_tokens, spec.max_length - len(prompt.token_ids)),
        spec.sampling,
        frozenset(spec.stop_token_ids),
        spec.stop_strings,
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
        completion=decode(completion.token_ids.tolist()),
        finish_reason=completion.finish_reason,
    )
