"""Recurrent layers over a prefix tree, in which each token continues from the state that its ancestors left.

Heads do not depend on each other. Ranks that divide the context therefore exchange their tokens for heads: each scans
the whole tree for some of the heads, and hands the other ranks their tokens back.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pawl.components.core.hardware import to_device
from pawl.components.kernels.forest_scan import ForestScan
from pawl.components.kernels.parallel_groups import Ranks, exchanged, rank_in, size_of
from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentShape, RecurrentState
from pawl.components.kernels.scan import PLAIN, ScanKernels
from pawl.components.packing.forest import Forest
from pawl.components.packing.tree import TreeRow


class TreeRecurrence:
    """The recurrence for one forward pass over the row of a `TreeAttention`.

    `prefix` has each layer's state after the nodes that the row leaves out, which needs an undivided context.
    """

    def __init__(
        self, row: TreeRow, prefix: Sequence[RecurrentState] = (), context: Ranks = None, kernels: ScanKernels = PLAIN
    ) -> None:
        self._row, self._prefix, self._context, self._kernels = row, prefix, context, kernels
        self._orders: Tensor | None = None

    @cached_property
    def _scan(self) -> ForestScan:
        start = int(self._row.runs[0][0]) if self._prefix else 0
        return ForestScan(Forest.of_tree(self._row.tree, start), self._kernels)

    def __call__(self, layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
        if self._context is None:
            return self._scan(layer, inputs, self._prefix[layer.index] if self._prefix else None)[0]
        if self._orders is None:
            self._orders = to_device(np.stack([self._row.places, self._row.places.argsort()]), inputs.channels.device)
        (by_node, by_rank), ranks = self._orders, size_of(self._context)

        def for_own_heads(by_head: Tensor) -> Tensor:
            """Turn [own tokens, ranks, ...] into this rank's part for all the tree's nodes."""
            return exchanged(by_head.transpose(0, 1).flatten(0, 1), self._context).index_select(0, by_node)

        gates = for_own_heads(torch.stack([inputs.time_step, inputs.strength], -1).unflatten(1, (ranks, -1)))
        own = RecurrentInputs(for_own_heads(_by_rank(inputs.channels, layer.shape, ranks)), *gates.unbind(-1))
        output, _ = self._scan(_own_part(layer, rank_in(self._context), ranks), own)
        output = exchanged(output.index_select(0, by_rank), self._context)
        return output.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)


def can_divide_heads(shape: RecurrentShape, ranks: int) -> bool:
    """Return whether each rank can take equally many heads, and whole key heads or a part of a single one."""
    return shape.heads % ranks == 0 and (shape.key_heads % ranks == 0 or ranks % shape.key_heads == 0)


def _by_rank(channels: Tensor, shape: RecurrentShape, ranks: int) -> Tensor:
    """Turn [..., channels] into [..., ranks, each rank's channels]. Ranks that share a key head each get a copy."""
    query, key, value = shape.split(channels)
    if shape.key_heads < ranks:
        query, key = (x.repeat_interleave(ranks // shape.key_heads, -2) for x in (query, key))
    return shape.join(*(x.unflatten(-2, (ranks, -1)) for x in (query, key, value)))


def _own_part(layer: RecurrentLayer, rank: int, ranks: int) -> RecurrentLayer:
    shape = layer.shape
    return RecurrentLayer(
        layer.index,
        replace(shape, heads=shape.heads // ranks, key_heads=max(1, shape.key_heads // ranks)),
        _by_rank(layer.conv_weight.T, shape, ranks)[:, rank].T.contiguous(),
        None if layer.conv_bias is None else _by_rank(layer.conv_bias, shape, ranks)[rank],
        layer.decay_rate.chunk(ranks)[rank],
        None if layer.skip is None else layer.skip.chunk(ranks)[rank],
    )
