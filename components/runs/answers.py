"""The answers that an offline algorithm's model writes to held-out prompts, beside the answers in those rows."""

import gc
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import accumulate, islice

import numpy as np
import torch

from pawl.components.images.inputs import ImageInputs
from pawl.components.metrics.model_comparison import Results
from pawl.components.records import Group, Prompt, Row, Sampling
from pawl.components.rollout.generation import request_for
from pawl.components.runs.backends import build_engine
from pawl.components.runs.inputs import Inputs

# An answer may have twice the tokens of the expected one, within these bounds.
_LEAST_TOKENS, _MOST_TOKENS = 64, 512


def with_answers(results: Results, inputs: Inputs, device: torch.device, count: int) -> Results:
    """Add the `expected` answer and the model's greedy `completion` to the first `count` held-out rows."""
    if not (examples := list(islice(_desirable_examples(inputs), count))):
        return results
    decode, images = partial(inputs.tokenizer.decode, skip_special_tokens=True), inputs.image_inputs
    spec, requests = replace(inputs.rollout_spec(held_out=True), sampling=Sampling(0.0)), []
    added: dict[tuple[str, int], Row] = {}
    for example in examples:
        prompt, expected = _last_exchange(example, images)
        budget = min(max(2 * len(expected), _LEAST_TOKENS), _MOST_TOKENS)
        requests.append(request_for(prompt, 0, replace(spec, max_new_tokens=budget)))
        fields = {"prompt": prompt.text or decode(list(prompt.token_ids)), "expected": decode(expected)}
        rejected = {"rejected": example.samples[1].completion} if len(example.samples) > 1 else {}
        added[prompt.source, prompt.row_index] = fields | rejected
    gc.collect()  # The model that computed the loss must leave the device first.
    engine = build_engine(inputs.recipe, inputs.model, device, inputs.tokenizer.decode, image_inputs=images)
    with closing(engine):
        for example, answer in zip(examples, engine.generate(requests), strict=True):
            written = {"completion": decode(answer.token_ids.tolist()), "finish_reason": answer.finish_reason}
            added[example.prompt.source, example.prompt.row_index] |= written
    return replace(results, samples=[row | added.get((row["source"], row["row"]), {}) for row in results.samples])


def _desirable_examples(inputs: Inputs) -> Iterator[Group]:
    """Yield the held-out examples in order, but for those whose only answer is labelled as bad."""
    assert inputs.validation is not None
    for draw in range(len(inputs.validation)):
        (example,) = inputs.validation.examples([draw])
        if inputs.recipe.algorithm.spec.row_kind != "labelled" or example.samples[0].grade.reward:
            yield example


def _last_exchange(example: Group, images: ImageInputs | None) -> tuple[Prompt, list[int]]:
    """Return the prompt of the example's last trained answer, exactly as training has it, and that answer's ids."""
    sample = example.samples[0]
    trained, ids = np.flatnonzero(sample.loss_mask), sample.token_ids.tolist()
    start, end = int(trained[np.diff(trained, prepend=-2) > 1][-1]), int(trained[-1]) + 1
    if not example.prompt.text and start == 1:  # Running text has no prompt, so the model continues its first half.
        start = max(end // 2, 1)
    first, first_image = max((x for x in sample.context_starts if x[0] < start), default=(0, 0))
    prompt_ids, media = tuple(ids[first:start]), sample.media[first_image:]
    if images:  # A conversation may go on, with more images, after its last trained answer.
        ends = accumulate(images.footprint(image).tokens for image in media)
        media = media[: sum(each <= prompt_ids.count(images.format.token_id) for each in ends)]
    return replace(example.prompt, token_ids=prompt_ids, media=media), ids[start:end]
