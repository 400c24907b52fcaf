"""Faster float32 linear layers on x86 processors.

torch gives these products to MKL, which is a quarter to a half slower than oneDNN on AMD's AVX-512 and with few rows.
The choice depends only on shapes and never on a timing, so a continued run rounds as an unbroken one does.
"""

import platform
from typing import Any

import torch
from torch import Tensor, nn

SMALLEST_WEIGHT = 1 << 16  # Entries. Below it, oneDNN's call costs more than it saves.
_TYPICAL_ROWS = 32
_MOST_PACKED_BYTES = 4 << 30  # A larger model is better off without a second copy.


class _Forward:
    """Stands in for a layer's `forward`."""

    def __init__(self, layer: nn.Linear) -> None:
        self.layer = layer
        self.packed: Tensor | None = None

    def __call__(self, inputs: Tensor) -> Tensor:
        weight, bias = self.layer.weight, self.layer.bias
        is_plain = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.numel()
        if not is_plain or torch.is_autocast_enabled("cpu") or torch.compiler.is_compiling():
            return nn.functional.linear(inputs, weight, bias)
        if torch.is_grad_enabled():
            return _Linear.apply(inputs, weight, bias)
        return _product(inputs, weight if self.packed is None else self.packed, bias)


def speed_up_linear_layers(module: nn.Module) -> None:
    """Only for a model that is whole in this process: gradients may be added to `grad` without passing any hook."""
    if platform.machine() != "x86_64" or not torch.backends.mkldnn.is_available():
        return
    for layer in (layer for layer in module.modules() if type(layer) is nn.Linear):
        if layer.weight.is_cpu and layer.weight.dtype == torch.float32 and layer.weight.numel() >= SMALLEST_WEIGHT:
            layer.forward = _Forward(layer)  # type: ignore[assignment]


class PackedWeights:
    """Copies in oneDNN's own layout, which it would otherwise make anew for each token. The layers use them instead."""

    def __init__(self, module: nn.Module) -> None:
        forwards = [layer.forward for layer in module.modules() if isinstance(layer.forward, _Forward)]
        fits = sum(forward.layer.weight.nbytes for forward in forwards) <= _MOST_PACKED_BYTES
        self._forwards = forwards if fits else []

    def make(self) -> None:
        for forward in self._forwards:
            if forward.packed is None:
                forward.packed = torch.ops.mkldnn._reorder_linear_weight(forward.layer.weight.detach(), _TYPICAL_ROWS)

    def drop(self) -> None:
        """Must come before any change to the weights."""
        for forward in self._forwards:
            forward.packed = None


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`."""
    return torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")


def _of_inputs(gradient: Tensor, weight: Tensor) -> Tensor:
    """Without AVX-512, MKL is the faster at this one."""
    return _product(gradient, weight.T) if torch.backends.cpu.get_cpu_capability() == "AVX512" else gradient @ weight


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight  # Not among the saved tensors, which activation checkpointing detaches from their `grad`.
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return _product(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        (gradient,), (inputs,), weight = gradients, ctx.saved_tensors, ctx.weight
        rows, of_weight = gradient.reshape(-1, len(weight)), None
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        if for_weight and weight.is_leaf and weight.grad is not None:
            weight.grad.addmm_(rows.T, inputs.reshape(len(rows), -1))  # Autograd would make a new matrix, and add that.
        elif for_weight:
            of_weight = rows.T @ inputs.reshape(len(rows), -1)
        return _of_inputs(gradient, weight) if for_inputs else None, of_weight, rows.sum(0) if for_bias else None
