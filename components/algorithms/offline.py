"""The samples that an offline algorithm makes of a dataset's rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np

from pawl.components.algorithms.base import Algorithm
from pawl.components.data.dataset import Dataset
from pawl.components.records import Group, Sample, true_spans

_REACH = 64  # How many earlier rows are searched for one with another prompt.


def prepared_groups(
    algorithm: Algorithm,
    rows: Dataset,
    draws: Sequence[int],
    shuffle_seed: int | None = None,
    part: slice = slice(None),
) -> Iterator[Group]:
    """Yield a group for each of `draws[part]`. A group depends on `draws`, but not on how they are split into parts.

    For an algorithm that asks for mismatched samples, a row's prompt is also joined with the answers of the nearest
    earlier row that has another prompt. The last of `draws` counts as coming before the first.
    """
    model = rows.parts[0].encoder.model

    @lru_cache(2 * _REACH)
    def example(position: int) -> Group:
        return rows.examples([draws[position]], shuffle_seed)[0]

    for position in range(len(draws))[part]:
        group = algorithm.prepare(example(position), model.pad_token_id)
        if algorithm.needs_mismatches and (other := _earlier_row(example, position, len(draws))):
            mismatched = (_mismatched(group, x, number, model.max_length) for number, x in enumerate(other.samples))
            group = replace(group, samples=(*group.samples, *mismatched))
        yield group


def _earlier_row(example: Callable[[int], Group], position: int, count: int) -> Group | None:
    own = example(position).prompt
    earlier = (example((position - back) % count) for back in range(1, min(count, _REACH + 1)))
    return next((x for x in earlier if (x.prompt.token_ids, x.prompt.media) != (own.token_ids, own.media)), None)


def _mismatched(group: Group, other: Sample, number: int, max_length: int) -> Sample:
    """Join the group's prompt with the first answer of another row's sample. Weight 0 keeps it out of training."""
    prompt, (start, end) = group.prompt, true_spans(other.loss_mask)[0]
    token_ids = np.concatenate([np.array(prompt.token_ids, np.int32), other.token_ids[start:end]])[:max_length]
    loss_mask = np.arange(len(token_ids)) >= len(prompt.token_ids)
    return Sample(f"{group.id}-m{number}", group.id, token_ids, loss_mask, media=prompt.media, weight=0.0)
