"""Attention over a prefix tree, in which each token sees its ancestors and nothing else.

Ranks that divide the context each take two runs of the row, an early and a late one, which evens out their work. They
keep their own queries and exchange keys and values.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from pawl.components.kernels.attention_hook import Attention, LayerRule
from pawl.components.kernels.blocked_attention import BlockedAttention
from pawl.components.kernels.parallel_groups import ModelParallelGroups, joined, rank_in, size_of
from pawl.components.packing.tree import TokenTree, TreeRow, padded_tree, shifted_positions

KeysAndValues = tuple[Tensor, Tensor]  # [heads, tokens, dim] each.
TreeKernel = Callable[[TreeRow, LayerRule, torch.device], Attention]  # Prepares a row for the layers of one rule.


class TreeAttention:
    """The attention for one forward pass over a tree. Give the model this rank's `token_ids` and `positions` with it.

    `prefix` has each layer's keys and values for the tree's first `start` nodes, which the row leaves out. `shifts` is
    `LanguageModel.shifts`: it changes `positions`, but not which tokens see which. `lookahead` is
    `LanguageModel.lookahead`.
    """

    def __init__(
        self,
        tree: TokenTree,
        prefix: Sequence[KeysAndValues] = (),
        parallel_groups: ModelParallelGroups | None = None,
        shifts: Callable[[np.ndarray], np.ndarray] = np.zeros_like,
        kernel: TreeKernel = BlockedAttention,
        lookahead: Callable[[np.ndarray, LayerRule], np.ndarray] | None = None,
    ) -> None:
        self.start = prefix[0][0].shape[1] if prefix else 0
        self.calls = 0
        self._prefix, self._context = prefix, parallel_groups.context if parallel_groups else None
        ranks, multiple = size_of(self._context), parallel_groups.multiple if parallel_groups else 1
        tree = padded_tree(tree, multiple if ranks == 1 else ranks * math.lcm(multiple, 2))
        runs = np.split(np.arange(self.start, len(tree.token_ids)), 1 if ranks == 1 else 2 * ranks)
        by_rank = [runs] if ranks == 1 else [[runs[rank], runs[-1 - rank]] for rank in range(ranks)]
        own = by_rank[rank_in(self._context)]
        positions = shifted_positions(tree, shifts(tree.token_ids))
        self.token_ids, self.positions = (x[np.concatenate(own)] for x in (tree.token_ids, positions))
        # Each node's index, once the prefix and the ranks' rows are concatenated.
        places = np.argsort(np.concatenate([np.arange(self.start), *chain.from_iterable(by_rank)]))
        self.row, self._kernel, self._lookahead = TreeRow(tree, own, places), kernel, lookahead
        self._by_rule: dict[tuple[LayerRule, bool], Attention] = {}

    @property
    def paths(self) -> list[np.ndarray]:
        """Return the index of each sequence's tokens in all ranks' rows, concatenated. The prefix's are negative."""
        return [self.row.places[path] - self.start for path in self.row.tree.paths]

    def whole_row(self, features: Tensor) -> tuple[Tensor, list[np.ndarray]]:
        """Gather all ranks' features [tokens, width], and also return `paths`."""
        return joined(features, self._context), self.paths

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        if self._context is not None:
            both = joined(torch.cat([key.to(value.dtype), value], -1).transpose(0, 1), self._context)
            key, value = both.transpose(0, 1).split([key.shape[-1], value.shape[-1]], -1)
        if self.start:
            key, value = (torch.cat(pair, 1) for pair in zip(self._prefix[self.calls], (key, value), strict=True))
        self.calls += 1
        query, key = query.to(value.dtype), key.to(value.dtype)  # Some families rotate them in float32.
        if (kind := (rule, rule.sinks is None)) not in self._by_rule:
            lookahead = self._lookahead(self.row.tree.token_ids, rule) if self._lookahead else None
            self._by_rule[kind] = self._kernel(replace(self.row, lookahead=lookahead), rule, query.device)
        return self._by_rule[kind](query, key, value, rule)
