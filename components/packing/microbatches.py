"""Splitting sequences into microbatches under a token budget, keeping those that share a prompt together."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pawl.components.packing.bins import balance, pack_bins, raise_to_multiple
from pawl.components.packing.tree import common_prefix, in_tree_order, tree_size
from pawl.components.records import Sample, contexts_of

_OPENING_SAVING = 128  # Tokens. A pass of its own costs about as much, as it visits every weight.

Keys = Callable[[np.ndarray, Sequence[str], bool], np.ndarray]  # As `Sight.keys`.


@dataclass(frozen=True)
class Packing:
    budget: int  # Tokens in a microbatch.
    shares_prefixes: bool = True
    method: str = "first_fit_decreasing"
    whole_groups: bool = False  # If so, a group over the budget goes alone and is not split.
    shares_opening: bool = True  # Whether the trainer computes what all its microbatches begin with once.
    keys: Keys | None = None  # For a model that reads images.


def model_input(sample: Sample, keys: Keys | None = None) -> np.ndarray:
    """The tokens that the model must read: those before the last trained one."""
    trained = np.flatnonzero(sample.loss_mask)
    token_ids = sample.token_ids[: trained[-1] if len(trained) else 0]
    return keys(token_ids, sample.media, True) if keys and sample.media else token_ids


def pack_sequences(
    sequences: Sequence[np.ndarray], group_ids: Sequence[Hashable], packing: Packing, num_ranks: int = 1
) -> list[list[int]]:
    """The indices in each microbatch. Its prefix tree fits the budget, unless it is one longer sequence alone."""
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


def shared_opening(microbatches: Sequence[Sequence[Sample]], keys: Keys | None = None) -> np.ndarray:
    """The first tokens of all the samples, if computing them once for all microbatches pays.

    They end before the first token whose logits are needed.
    """
    opening = None
    for sample in (sample for microbatch in microbatches for sample in contexts_of(microbatch)):
        context = model_input(sample, keys)[: max(int(sample.loss_mask.argmax()) - 1, 0)]
        opening = context if opening is None else opening[: common_prefix(opening, context)]
    if opening is None or len(opening) * (len(microbatches) - 1) < _OPENING_SAVING:
        return np.empty(0, dtype=np.int64)
    return opening


def _split_group(sequences: Sequence[np.ndarray], members: list[int], budget: int) -> Iterator[tuple[list[int], int]]:
    """A group in as few pieces as the budget allows, with the size of each piece's tree."""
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
