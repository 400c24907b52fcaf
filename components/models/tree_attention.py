"""Attention over a prefix tree, in which each token sees its ancestors and nothing else.

In depth-first order a run of nodes can see only itself and the ancestors of its first node. So the row is cut into
blocks, each with a short list of keys, and the rest of the square mask is never computed.

Ranks that divide the context each take two runs of the row, an early and a late one, which evens out their work. They
keep their own queries and exchange keys and values.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pawl.components.models.attention import LayerRule
from pawl.components.models.division import Division, joined, rank_in, size_of
from pawl.components.packing.tree import TokenTree, padded_tree, shifted_positions

KeysAndValues = tuple[Tensor, Tensor]  # [heads, tokens, dim] each.

_SMALLEST_BLOCK = {"cpu": 128, "cuda": 1024}
_LARGEST_BLOCK = 4096


@dataclass(frozen=True)
class _Blocks:
    query_counts: list[int]
    key_counts: list[int]
    key_places: Tensor  # Those of all blocks, end to end.
    biases: list[Tensor]  # [queries, keys] for each block: 0 or minus infinity.


class TreeAttention:
    """The model is given this rank's `token_ids` and `positions`, and this as its attention."""

    def __init__(
        self,
        tree: TokenTree,
        opening: Sequence[KeysAndValues] = (),
        division: Division | None = None,
        shifts: Callable[[np.ndarray], np.ndarray] = np.zeros_like,
    ) -> None:
        """`opening` has each layer's keys and values for the tree's first `start` nodes, which the row leaves out.

        `shifts` is as in `LanguageModel`. It changes `positions`, and not who sees whom.
        """
        self.start = opening[0][0].shape[1] if opening else 0
        self.calls = 0
        self._opening, self._context = opening, division.context if division else None
        ranks, multiple = size_of(self._context), division.multiple if division else 1
        self._tree = tree = padded_tree(tree, multiple if ranks == 1 else ranks * math.lcm(multiple, 2))
        runs = np.split(np.arange(self.start, len(tree.token_ids)), 1 if ranks == 1 else 2 * ranks)
        by_rank = [runs] if ranks == 1 else [[runs[rank], runs[-1 - rank]] for rank in range(ranks)]
        self._runs = by_rank[rank_in(self._context)]
        positions = shifted_positions(tree, shifts(tree.token_ids))
        self.token_ids, self.positions = (x[np.concatenate(self._runs)] for x in (tree.token_ids, positions))
        # Where each node stands, once the opening and the ranks' rows are joined.
        self._places = np.argsort(np.concatenate([np.arange(self.start), *chain.from_iterable(by_rank)]))
        self._blocks: dict[int | None, _Blocks] = {}  # By window. Layers share them.

    def whole_row(self, features: Tensor) -> tuple[Tensor, list[np.ndarray]]:
        """From this rank's features [tokens, width] to those of all, and the row of each token of each sequence."""
        return joined(features, self._context), [self._places[path] - self.start for path in self._tree.paths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        if self._context is not None:
            both = joined(torch.cat([key.to(value.dtype), value], -1).transpose(0, 1), self._context)
            key, value = both.transpose(0, 1).split([key.shape[-1], value.shape[-1]], -1)
        if self.start:
            key, value = (torch.cat(pair, 1) for pair in zip(self._opening[self.calls], (key, value), strict=True))
        self.calls += 1
        query, key = query.to(value.dtype), key.to(value.dtype)  # Under autocast, rotary embedding gives float32.
        if rule.window not in self._blocks:
            self._blocks[rule.window] = _cut_into_blocks(self._tree, self._runs, self._places, rule.window, query)
        blocks = self._blocks[rule.window]
        # One gather and a split, because the gradient of each separate slice would be as large as the whole row.
        keys, values = (x.index_select(1, blocks.key_places).split(blocks.key_counts, 1) for x in (key, value))
        parts = zip(query.split(blocks.query_counts, 1), keys, values, blocks.biases, strict=True)
        return torch.cat([_attend(q, k, v, bias, rule).transpose(0, 1) for q, k, v, bias in parts])


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, rule: LayerRule) -> Tensor:
    if rule.softcap is not None or query.is_cuda:  # CUDA's masked kernel does not take grouped heads.
        key, value = (x.repeat_interleave(len(query) // len(x), 0) for x in (key, value))
    if rule.softcap is not None:
        scores = rule.capped(query @ key.mT * rule.scale) + bias
        return scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    grouped = len(query) != len(key)
    return scaled_dot_product_attention(
        query[None], key[None], value[None], bias, scale=rule.scale, enable_gqa=grouped
    ).squeeze(0)


def _cut_into_blocks(
    tree: TokenTree, runs: list[np.ndarray], places: np.ndarray, window: int | None, like: Tensor
) -> _Blocks:
    positions, subtree_end = (torch.as_tensor(x, device=like.device) for x in (tree.positions, tree.subtree_end))
    key_lists, biases = [], []
    for ancestors, own in _spans(tree, runs, _SMALLEST_BLOCK[like.device.type]):
        if window is not None:
            ancestors = ancestors[tree.positions[ancestors] > tree.positions[own].min() - window]
        key_lists.append(np.concatenate([ancestors, own]))
        keys = torch.as_tensor(key_lists[-1], device=like.device)
        queries = keys[len(ancestors) :, None]
        visible = (keys <= queries) & (queries < subtree_end[keys])
        if window is not None:
            visible &= positions[queries] - positions[keys] < window
        biases.append(like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf))
    key_places = torch.as_tensor(places[np.concatenate(key_lists)], device=like.device)
    return _Blocks([len(bias) for bias in biases], [len(keys) for keys in key_lists], key_places, biases)


def _spans(tree: TokenTree, runs: list[np.ndarray], smallest: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For each block: the ancestors of its first node, and its own nodes."""
    for run in runs:
        while len(run):
            ancestors = np.flatnonzero(tree.subtree_end[: run[0]] > run[0])
            # Blocks grow with their context, which bounds the copies of keys that the backward pass keeps.
            own, run = np.split(run, [min(max(smallest, len(ancestors) // 2), _LARGEST_BLOCK)])
            yield ancestors, own
