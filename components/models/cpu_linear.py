"""Faster linear layers and embeddings on x86 processors.

torch gives float32 products to MKL, which is a quarter to a half slower than oneDNN on AMD's AVX-512 and with few rows.
It gives bfloat16 products to oneDNN itself, so those gain from packed weights and from fewer copies of gradients.
The choice depends only on shapes and never on a timing, so a continued run rounds as an unbroken one does.
"""

import platform
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT = 1 << 16  # For a weight with fewer entries, calling oneDNN costs more than it saves.
_TYPICAL_ROWS = 32
_TILE = 1 << 21  # Entries of a bfloat16 gradient that are computed and added to the float32 sum at once.
_TALL = 16  # An output layer has at least this many rows for each column.
_MOST_PACKED_BYTES = 4 << 30  # A larger model is better off without a second copy.


class _Forward:
    """A replacement for a linear layer's `forward`, which uses oneDNN."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        if inputs.dtype != weight.dtype or not inputs.numel() or torch.compiler.is_compiling():
            return nn.functional.linear(inputs, weight, bias)
        if torch.is_grad_enabled():
            return _Linear.apply(inputs, weight, bias)
        return _product(inputs, weight if self.packed is None else self.packed, bias)


def _embed(layer: nn.Embedding, token_ids: Tensor) -> Tensor:
    return _Embedding.apply(token_ids, layer.weight, layer.padding_idx)


def speed_up_linear_layers(module: nn.Module) -> None:
    """Replace `forward` in large linear layers and embeddings. Gradients skip hooks, so the model must be unsharded."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    types = {torch.float32, torch.bfloat16} if torch.ops.mkldnn._is_mkldnn_bf16_supported() else {torch.float32}
    for layer in (layer for layer in module.modules() if type(layer) in (nn.Linear, nn.Embedding)):
        weight = layer.get_parameter("weight")
        if weight.is_cpu and weight.dtype in types and weight.numel() >= SMALLEST_WEIGHT:
            layer.forward = _Forward(layer) if isinstance(layer, nn.Linear) else partial(_embed, layer)  # type: ignore[arg-type]


class PackedWeights:
    """Copies of the linear weights in oneDNN's layout, which it would otherwise make again for each token."""

    def __init__(self, module: nn.Module) -> None:
        forwards = [layer.forward for layer in module.modules() if isinstance(layer.forward, _Forward)]
        fits = sum(forward.layer.weight.nbytes for forward in forwards) <= _MOST_PACKED_BYTES
        self._forwards = forwards if fits else []

    def make(self) -> None:
        for forward in self._forwards:
            if forward.packed is None:
                forward.packed = torch.ops.mkldnn._reorder_linear_weight(forward.layer.weight.detach(), _TYPICAL_ROWS)

    def drop(self) -> None:
        """Discard the copies. Call this before any change to the weights, since the layers use the copies instead."""
        for forward in self._forwards:
            forward.packed = None


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `left @ right.T + bias`."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def _input_gradient(rows: Tensor, weight: Tensor) -> Tensor:
    """Return `rows @ weight`. In float32 without AVX-512, MKL computes this product faster than oneDNN."""
    if weight.dtype == torch.float32:
        return _product(rows, weight.T) if torch.backends.cpu.get_cpu_capability() == "AVX512" else rows @ weight
    return (weight.T @ rows.T).T.contiguous() if len(weight) >= _TALL * weight.shape[1] else rows @ weight


def _gradient_of(weight: Tensor) -> Tensor:
    """Return `weight.grad`, to add to in place. Autograd would make, convert and add a new matrix for each pass."""
    if weight.grad is None:
        weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    return weight.grad


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token_ids: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        ctx.token_ids, ctx.weight, ctx.padding = token_ids, weight, padding
        return nn.functional.embedding(token_ids, weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[None, None, None]:
        total, token_ids = _gradient_of(ctx.weight), ctx.token_ids.flatten()
        rows = gradients[0].reshape(len(token_ids), -1).to(total.dtype)
        if ctx.padding is not None:  # As in torch, the padding token's embedding gets no gradient.
            rows = rows.masked_fill((token_ids == ctx.padding)[:, None], 0)
        total.index_add_(0, token_ids, rows)
        return None, None, None


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight  # Activation checkpointing would detach a saved tensor from its `grad`.
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        (gradient,), (inputs,), weight = gradients, ctx.saved_tensors, ctx.weight
        rows, (for_inputs, for_weight, for_bias) = gradient.reshape(-1, len(weight)), ctx.needs_input_grad
        if for_weight:
            total, inputs = _gradient_of(weight), inputs.reshape(len(rows), -1)
            if total.dtype == rows.dtype:
                total.addmm_(rows.T, inputs)
            else:
                height = max(1, _TILE // weight.shape[1])
                for tile, columns in zip(total.split(height), rows.split(height, 1), strict=True):
                    tile.add_(columns.T @ inputs)
        input_gradient = _input_gradient(rows, weight).view(*gradient.shape[:-1], -1) if for_inputs else None
        return input_gradient, None, rows.sum(0) if for_bias else None
