"""Assigning samples to ranks and to microbatches under a token budget, keeping those that share a prompt together."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from pawl.components.losses.base import Loss, sum_counts
from pawl.components.packing.bins import (
    balance,
    deal_in_rounds,
    length_buckets,
    pack_bins,
    padded_width,
    raise_to_multiple,
)
from pawl.components.packing.tree import build_tree, common_prefix, in_tree_order, tree_size
from pawl.components.records import Layout, Sample, contexts_of

_LEAST_PREFIX_SAVING = 128  # Tokens. A separate pass for the prefix costs about this much, as it reads every weight.

Keys = Callable[[np.ndarray, Sequence[str], bool], np.ndarray]  # The type of `ImageInputs.keys`.


@dataclass(frozen=True)
class Packing:
    """The rules for dividing samples into microbatches."""

    budget: int  # Tokens in a microbatch.
    shares_prefixes: bool = True
    method: str = "first_fit_decreasing"
    whole_groups: bool = False  # If true, a group over the budget gets its own microbatch and is not split.
    computes_prefix_once: bool = True  # Whether the trainer computes the prefix of all its microbatches only once.
    keys: Keys | None = None  # For a model that reads images: makes the tokens of different images differ.


def model_input(sample: Sample, keys: Keys | None = None) -> np.ndarray:
    """Return the tokens that the model must read: all those before the last trained one."""
    trained = np.flatnonzero(sample.loss_mask)
    token_ids = sample.token_ids[: trained[-1] if len(trained) else 0]
    return keys(token_ids, sample.media, True) if keys and sample.media else token_ids


def pack_sequences(
    sequences: Sequence[np.ndarray], group_ids: Sequence[Hashable], packing: Packing, num_ranks: int = 1
) -> list[list[int]]:
    """Return the indices in each microbatch, whose prefix tree fits the budget unless it is one longer sequence."""
    if not sequences:
        return []
    # What all sequences begin with, such as a system prompt, takes its room once per microbatch.
    common = min((shared for _, shared in list(in_tree_order(sequences))[1:]), default=0)
    budget, groups = packing.budget, members_by_group(group_ids)
    if packing.whole_groups:
        pieces = [(members, tree_size([sequences[index] for index in members])) for members in groups]
    else:
        pieces = [piece for members in groups for piece in _split_group(sequences, members, budget)]
    alone = [members for members, size in pieces if size > budget]
    fitting = [(members, size - common) for members, size in pieces if size <= budget]
    sizes = [size for _, size in fitting]
    bins = pack_bins(sizes, budget - common, packing.method)
    if num_ranks > 1 and bins:
        # Ranks wait for each other after every microbatch, so these should be equally many and equally large.
        bins = raise_to_multiple([[-1]] * len(alone) + bins, num_ranks)[len(alone) :]
        even = balance(sizes, len(bins))
        if all(chosen and sum(sizes[piece] for piece in chosen) <= budget - common for chosen in even):
            bins = even
    return alone + [[index for piece in chosen for index in fitting[piece][0]] for chosen in bins]


def members_by_group(group_ids: Sequence[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for index, group_id in enumerate(group_ids):
        groups.setdefault(group_id, []).append(index)
    return list(groups.values())


def shared_prefix(microbatches: Sequence[Sequence[Sample]], keys: Keys | None = None) -> np.ndarray:
    """Return the tokens that all the samples begin with, or none if computing them only once would save little.

    The prefix ends before the first token whose logits are needed.
    """
    prefix = None
    for sample in (sample for microbatch in microbatches for sample in contexts_of(microbatch)):
        context = model_input(sample, keys)[: max(int(sample.loss_mask.argmax()) - 1, 0)]
        prefix = context if prefix is None else prefix[: common_prefix(prefix, context)]
    if prefix is None or len(prefix) * (len(microbatches) - 1) < _LEAST_PREFIX_SAVING:
        return np.empty(0, dtype=np.int64)
    return prefix


def _split_group(sequences: Sequence[np.ndarray], members: list[int], budget: int) -> Iterator[tuple[list[int], int]]:
    """Split a group into as few pieces as the budget allows. Yield each with the size of its prefix tree."""
    piece: list[int] = []
    size = 0
    for position, shared in in_tree_order([sequences[index] for index in members]):
        length = len(sequences[members[position]])
        if piece and size + length - shared > budget:
            yield piece, size
            piece, size, shared = [], 0, 0
        piece.append(members[position])
        size += length - shared
    yield piece, size


def pack_samples(samples: Sequence[Sample], packing: Packing) -> list[list[Sample]]:
    """Divide samples into microbatches for one rank."""
    return _by_rank(samples, packing, 1)[0]


def lay_out(samples: Sequence[Sample], loss: Loss, packing: Packing, num_ranks: int) -> Layout:
    """Plan one update. Samples that cannot contribute to the loss count in its divisors, but are not computed."""
    computed = [sample for sample in samples if sample.num_trained and loss.contributes(sample)]
    # With nothing to learn, one sample still goes forward so that sampler and trainer are compared on every step.
    computed = computed or [sample for sample in samples if sample.weight and sample.num_trained][:1]
    by_rank = _by_rank(computed, replace(packing, whole_groups=loss.needs_whole_groups), num_ranks)
    tokens = sum(_size(microbatch, packing) for rank in by_rank for microbatch in rank)
    if packing.shares_prefixes and packing.computes_prefix_once:
        tokens -= sum(len(shared_prefix(rank, packing.keys)) * (len(rank) - 1) for rank in by_rank)
    return Layout(
        totals=sum_counts(loss, samples),
        microbatches=[[[sample.id for sample in microbatch] for microbatch in rank] for rank in by_rank],
        group_ids=[sorted({sample.group_id for microbatch in rank for sample in microbatch}) for rank in by_rank],
        computed_samples=len(computed),
        computed_tokens=tokens,
    )


def _by_rank(samples: Sequence[Sample], packing: Packing, num_ranks: int) -> list[list[list[Sample]]]:
    sequences, group_ids = [_footprint(x, packing) for x in samples], [sample.group_id for sample in samples]
    if not packing.shares_prefixes:
        units = members_by_group(group_ids if packing.whole_groups else range(len(samples)))
        lengths = [max(len(sequences[index]) for index in unit) for unit in units]
        buckets = length_buckets(lengths, packing.budget // max(map(len, units), default=1), num_ranks)
        return [[[samples[index] for unit in chosen for index in units[unit]] for chosen in rank] for rank in buckets]
    if num_ranks > 1:
        # A budget above an equal part of the tokens would leave ranks idle. Each part needs room for a whole prompt.
        longest = max(map(len, sequences), default=0)
        per_rank = longest + -(-(tree_size(sequences) - longest) // num_ranks)
        packing = replace(packing, budget=min(packing.budget, per_rank))
    bins = pack_sequences(sequences, group_ids, packing, num_ranks)
    microbatches = [[samples[index] for index in chosen] for chosen in bins]
    if num_ranks == 1:
        return [microbatches]
    sizes = [_size(microbatch, packing) for microbatch in microbatches]
    return [[microbatches[index] for index in part] for part in deal_in_rounds(sizes, num_ranks)]


def _footprint(sample: Sample, packing: Packing) -> np.ndarray:
    """Return the tokens that a sample adds to a microbatch. A prefix that its contexts share appears once."""
    if not sample.context_starts or not packing.shares_prefixes:
        return model_input(sample, packing.keys)
    return build_tree([model_input(context, packing.keys) for context in sample.contexts()]).token_ids


def _size(samples: Sequence[Sample], packing: Packing) -> int:
    sequences = [model_input(context, packing.keys) for context in contexts_of(samples)]
    return tree_size(sequences) if packing.shares_prefixes else len(sequences) * padded_width(max(map(len, sequences)))
