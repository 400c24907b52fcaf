"""Attention over a prefix tree through FlexAttention, which skips the tiles of the mask that are empty.

Queries and keys are padded to powers of two, so a run compiles few kernels. Tiles of padding are skipped as well.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from pawl.components.core.hardware import to_device
from pawl.components.kernels.attention_hook import LayerRule
from pawl.components.packing.tree import TreeRow

TILE = 128
SHORTEST = 1024
_MOST_VARIANTS = 256  # Past its limit torch would run the function uncompiled, and build the whole square of scores.


class FlexTreeAttention:
    """Attention over one row's prefix tree, for the layers that have `rule`."""

    def __init__(self, row: TreeRow, rule: LayerRule, device: torch.device) -> None:
        self.mask = tree_mask(row, rule, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        (queries, keys), tokens = self.mask.seq_lengths, query.shape[1]
        inputs = _padded(query, queries), _padded(key, keys), _padded(value, keys)
        options = {"score_mod": _soft_cap(rule.softcap), "block_mask": self.mask, "scale": rule.scale}
        attend = partial(compiled_flex_attention(), *inputs, **options, enable_gqa=True)
        with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS):
            if rule.sinks is None:
                return attend()[0, :, :tokens].transpose(0, 1)
            output, extra = attend(return_aux=AuxRequest(lse=True))
        # This is the share of each softmax that the sink leaves to the keys.
        share = (extra.lse[0, :, :tokens] - rule.sinks[:, None].float()).sigmoid()
        return (output[0, :, :tokens] * share[..., None]).to(value.dtype).transpose(0, 1)


@cache
def compiled_flex_attention() -> Callable[..., Any]:
    return torch.compile(flex_attention, dynamic=False, fullgraph=True)


def tree_mask(row: TreeRow, rule: LayerRule, device: torch.device) -> BlockMask:
    """Build the block mask on the host from each tile's extreme values, without looking at single entries."""
    tree, queries, keys = row.tree, np.concatenate(row.runs), np.argsort(row.places)
    beyond = len(keys)  # A query of padding is a node after the last, which sees nothing.
    query_nodes = _filled(row.horizons(queries), beyond)
    earliest = _filled(rule.earliest(tree.positions[queries]), beyond)
    key_nodes, key_ends, key_positions = (_filled(x, 0) for x in (keys, tree.subtree_end[keys], tree.positions[keys]))

    def visible(query_side: tuple[Any, Any, Any], key_side: tuple[Any, Any, Any]) -> np.ndarray:
        node_for_start, node_for_end, first_position = (x[:, None] for x in query_side)
        start, end, position = key_side
        return (start <= node_for_start) & (node_for_end < end) & (position >= first_position)

    low, high = (lambda x: x.reshape(-1, TILE).min(1)), (lambda x: x.reshape(-1, TILE).max(1))
    some = visible(
        (high(_filled(row.horizons(queries), 0)), low(query_nodes), low(earliest)),
        (low(_filled(keys, beyond)), high(key_ends), high(key_positions)),
    )
    full = visible(
        (low(query_nodes), high(query_nodes), high(earliest)), (high(key_nodes), low(key_ends), low(key_positions))
    )
    nodes, firsts, starts, ends, positions = (
        to_device(x, device, torch.int32) for x in (query_nodes, earliest, key_nodes, key_ends, key_positions)
    )

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (starts[key] <= nodes[query]) & (nodes[query] < ends[key]) & (positions[key] >= firsts[query])

    def listed(tiles: np.ndarray) -> tuple[Tensor, Tensor]:
        counts, indices = tiles.sum(1), np.argsort(~tiles, axis=1, kind="stable")
        return to_device(counts[None, None], device, torch.int32), to_device(indices[None, None], device, torch.int32)

    return BlockMask.from_kv_blocks(*listed(some & ~full), *listed(full), BLOCK_SIZE=TILE, mask_mod=sees)


def _filled(values: np.ndarray, filler: int) -> np.ndarray:
    length = max(SHORTEST, 1 << (len(values) - 1).bit_length())
    return np.pad(values, (0, length - len(values)), constant_values=filler)


def _padded(values: Tensor, tokens: int) -> Tensor:
    """Pad to `tokens`, always as a contiguous copy, since compiled code is specific to the strides."""
    return pad(values, (0, 0, 0, tokens - values.shape[1])).contiguous()[None]


@cache
def _soft_cap(cap: float | None) -> Callable[..., Tensor] | None:
    return None if cap is None else lambda score, batch, head, query, key: torch.tanh(score / cap) * cap
