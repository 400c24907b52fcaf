"""Attention over a prefix tree in plain operators. It serves CPUs, and is what FlexAttention is checked against.

In depth-first order a run of nodes can see only itself and the ancestors of its first node. So the row is cut into
blocks, each with a short list of keys, and the rest of the square mask is never computed. Scores and their softmax are
float32. The backward pass computes them again, so only queries, keys and values are kept.

A sink takes the place of a block's last key, which is padding, with a value of 0.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pawl.components.core.hardware import has_native_bfloat16, to_device
from pawl.components.kernels.attention_hook import LayerRule
from pawl.components.packing.tree import TreeRow

BLOCK_QUERIES = {"cpu": 128, "cuda": 1024}
_KEY_MULTIPLE = 16  # oneDNN generates code for each new shape of a product, so there should be few.


@dataclass(frozen=True)
class _Block:
    queries: slice
    key_indices: Tensor
    bias: Tensor  # [queries, 1, keys]: 0 or minus infinity.


class BlockedAttention:
    """Attention over one row's prefix tree, for the layers that have `rule`."""

    def __init__(self, row: TreeRow, rule: LayerRule, device: torch.device) -> None:
        self._blocks = list(_cut_into_blocks(row, rule, device))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        return _Attend.apply(query, key, value, rule.sinks, self._blocks, rule)


def _cut_into_blocks(row: TreeRow, rule: LayerRule, device: torch.device) -> Iterator[_Block]:
    tree, size, done = row.tree, BLOCK_QUERIES[device.type], 0
    earliest, spare = rule.earliest(tree.positions), int(rule.sinks is not None)
    per_node = tree.positions, tree.subtree_end, earliest, row.horizons(np.arange(len(earliest)))
    positions, subtree_end, firsts, horizons = to_device(np.stack(per_node), device)
    for own in (run[start : start + size] for run in row.runs for start in range(0, len(run), size)):
        ancestors = np.flatnonzero(tree.subtree_end[: own[0]] > own[0])
        ancestors = ancestors[tree.positions[ancestors] >= earliest[own].min()]
        seen = np.concatenate([ancestors, np.arange(own[0], row.horizons(own).max() + 1)])
        nodes = np.pad(seen, (0, spare + -(len(seen) + spare) % _KEY_MULTIPLE), "edge")
        keys, queries = to_device(nodes, device), slice(own[0], own[-1] + 1)
        visible = (keys <= horizons[queries, None]) & (horizons[queries, None] < subtree_end[keys])
        visible[:, len(seen) :] = False
        if rule.window or rule.chunk:
            visible &= positions[keys] >= firsts[queries, None]
        bias = torch.zeros(visible.shape, device=device).masked_fill_(~visible, -torch.inf)
        yield _Block(slice(done, done + len(own)), to_device(row.places[nodes], device), bias[:, None])
        done += len(own)


class _Attend(torch.autograd.Function):
    """Blockwise attention. Query heads that share a key head are rows of one product, so keys are never repeated."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, blocks: list[_Block], rule: LayerRule
    ) -> Tensor:
        query = _by_key_head(query.transpose(0, 1), len(key))
        ctx.blocks, ctx.rule = blocks, rule
        ctx.save_for_backward(query, key, value, sinks)
        output = value.new_empty(query.shape[1], len(key), query.shape[2], value.shape[-1])
        for block in blocks:
            keys, values = _keys_and_values(key, value, sinks, block)
            weights, _ = _weights(query[:, block.queries].flatten(1, 2), keys, sinks, block, rule)
            result = torch.bmm(weights.to(value.dtype), values)
            output[block.queries] = result.unflatten(1, (-1, query.shape[2])).transpose(0, 1)
        return output.flatten(1, 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None, None, None]:
        (query, key, value, sinks), rule = ctx.saved_tensors, ctx.rule
        grad_output = _by_key_head(gradients[0], len(key))
        grad_query = query.new_empty(query.shape[1], len(key), *query.shape[2:])
        # These are indexed by token first, so that each block adds whole rows.
        grad_key, grad_value = (x.new_zeros(x.transpose(0, 1).shape, dtype=torch.float32) for x in (key, value))
        grad_sinks = None if sinks is None else torch.zeros_like(sinks, dtype=torch.float32)
        for block in ctx.blocks:
            keys, values = _keys_and_values(key, value, sinks, block)
            queries, grad_result = (x[:, block.queries].flatten(1, 2) for x in (query, grad_output))
            weights, slope = _weights(queries, keys, sinks, block, rule)
            grad_weights = float32_product(grad_result, values)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, torch.float32)
            if grad_sinks is not None:
                grad_sinks += grad_scores[..., -1].unflatten(1, (len(block.bias), -1)).sum(1).flatten()
                grad_scores[..., -1] = weights[..., -1] = 0
            grad_scores = (grad_scores if slope is None else grad_scores.mul_(slope)).to(key.dtype)
            grad_queries = torch.bmm(grad_scores, keys).mul_(rule.scale)
            grad_query[block.queries] = grad_queries.unflatten(1, (-1, query.shape[2])).transpose(0, 1)
            grad_keys = torch.bmm(grad_scores.mT, queries)
            grad_values = torch.bmm(weights.to(value.dtype).mT, grad_result)
            grad_key.index_add_(0, block.key_indices, grad_keys.transpose(0, 1).float(), alpha=rule.scale)
            grad_value.index_add_(0, block.key_indices, grad_values.transpose(0, 1).float())
        grad_query, grad_key, grad_value = (x.transpose(0, 1) for x in (grad_query.flatten(1, 2), grad_key, grad_value))
        return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype), grad_sinks, None, None


def _by_key_head(values: Tensor, key_heads: int) -> Tensor:
    """Reshape [tokens, heads, dim] to [key heads, tokens, query heads per key head, dim]."""
    return values.unflatten(1, (key_heads, -1)).transpose(0, 1).contiguous()


def _keys_and_values(key: Tensor, value: Tensor, sinks: Tensor | None, block: _Block) -> tuple[Tensor, Tensor]:
    keys, values = (x.index_select(1, block.key_indices) for x in (key, value))
    if sinks is not None:
        values[:, -1] = 0
    return keys, values


def _weights(
    queries: Tensor, keys: Tensor, sinks: Tensor | None, block: _Block, rule: LayerRule
) -> tuple[Tensor, Tensor | None]:
    """Return the attention weights [key heads, rows, keys], and the soft cap's derivative at each score, if any."""
    scores = float32_product(queries, keys).unflatten(1, (len(block.bias), -1))
    scale, slope = rule.scale, None
    if rule.softcap is not None:
        scale, scores = rule.softcap, scores.mul_(rule.scale / rule.softcap).tanh_()
        slope = (1 - scores.square()).flatten(1, 2)
    torch.add(block.bias, scores, alpha=scale, out=scores)
    if sinks is not None:
        scores[..., -1] = sinks.view(len(keys), 1, -1)
    return scores.flatten(1, 2).softmax(-1), slope


def float32_product(left: Tensor, right: Tensor) -> Tensor:
    """Return the batched `left @ right.mT`, with no gradient, in float32: bfloat16 is too coarse for scores."""
    if left.dtype == torch.float32:
        return torch.bmm(left, right.mT)
    if not left.is_cpu:
        return torch.bmm(left, right.mT, out_dtype=torch.float32)
    with products_for(left):
        return torch.bmm(left.float(), right.float().mT)


@contextmanager
def products_for(inputs: Tensor) -> Iterator[None]:
    """Let a CPU round the operands of float32 products to bfloat16, if the `inputs` that they come from have that type.

    The setting hands the products from MKL to oneDNN, which is twice as fast with AVX-512 even where it rounds nothing.
    """
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    may_round = inputs.is_cpu and inputs.dtype == torch.bfloat16 and has_native_bfloat16(inputs.device)
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16" if may_round else "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before
