"""Attention over a prefix tree, in which each token sees its ancestors and nothing else.

In depth-first order a run of nodes can see only itself and the ancestors of its first node. So the row is cut into
blocks, each with a short list of keys, and the rest of the square mask is never computed.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from pawl.components.models.attention import LayerRule
from pawl.components.packing.tree import TokenTree

KeysAndValues = tuple[Tensor, Tensor]  # [heads, tokens, dim] each.

_SMALLEST_BLOCK = {"cpu": 128, "cuda": 1024}
_LARGEST_BLOCK = 4096


@dataclass(frozen=True)
class _Blocks:
    query_counts: list[int]
    key_counts: list[int]
    key_nodes: Tensor  # Those of all blocks, end to end.
    biases: list[Tensor]  # [queries, keys] for each block: 0 or minus infinity.


class TreeAttention:
    def __init__(self, tree: TokenTree, opening: Sequence[KeysAndValues] = ()) -> None:
        """`opening` has each layer's keys and values for the tree's first `start` nodes, which the row leaves out."""
        self.start = opening[0][0].shape[1] if opening else 0
        self.calls = 0
        self._opening = opening
        self._tree = tree
        self._blocks: dict[int | None, _Blocks] = {}  # By window. Layers share them.

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        if self.start:
            key, value = (torch.cat(pair, 1) for pair in zip(self._opening[self.calls], (key, value), strict=True))
        self.calls += 1
        query, key = query.to(value.dtype), key.to(value.dtype)  # Under autocast, rotary embedding gives float32.
        if rule.window not in self._blocks:
            self._blocks[rule.window] = _cut_into_blocks(self._tree, self.start, rule.window, query)
        blocks = self._blocks[rule.window]
        # One gather and a split, because the gradient of each separate slice would be as large as the whole row.
        keys, values = (x.index_select(1, blocks.key_nodes).split(blocks.key_counts, 1) for x in (key, value))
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


def _cut_into_blocks(tree: TokenTree, start: int, window: int | None, like: Tensor) -> _Blocks:
    positions, subtree_end = (torch.as_tensor(x, device=like.device) for x in (tree.positions, tree.subtree_end))
    key_lists, biases = [], []
    while start < len(tree.token_ids):
        ancestors = np.flatnonzero(tree.subtree_end[:start] > start)
        # Blocks grow with their context, which bounds the copies of keys that the backward pass keeps.
        length = min(max(_SMALLEST_BLOCK[like.device.type], len(ancestors) // 2), _LARGEST_BLOCK)
        own = np.arange(start, min(start + length, len(tree.token_ids)))
        if window is not None:
            ancestors = ancestors[tree.positions[ancestors] > tree.positions[own].min() - window]
        keys = torch.as_tensor(np.concatenate([ancestors, own]), device=like.device)
        queries = keys[len(ancestors) :, None]
        visible = (keys <= queries) & (queries < subtree_end[keys])
        if window is not None:
            visible &= positions[queries] - positions[keys] < window
        key_lists.append(keys)
        biases.append(like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf))
        start += len(own)
    return _Blocks([len(bias) for bias in biases], [len(keys) for keys in key_lists], torch.cat(key_lists), biases)
