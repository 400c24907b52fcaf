"""A faster matrix product for the few rows of a decoding step on CPU."""

from functools import partial

import torch
from torch import Tensor, nn

_NARROW = range(8, 129)
# What these produce is only ever multiplied or added, so it may stay transposed in memory.
_ANY_LAYOUT = ("gate_proj", "up_proj", "down_proj", "o_proj")


def speed_up_narrow_batches(module: nn.Module) -> None:
    """With few rows, MKL computes `W @ x.T` about half again as fast as the usual `x @ W.T`."""
    for name, layer in module.named_modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            any_layout = name.rpartition(".")[2] in _ANY_LAYOUT
            layer.forward = partial(_linear, layer, any_layout)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, any_layout: bool, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in _NARROW:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T
    if layer.bias is not None:
        outputs += layer.bias
    return (outputs if any_layout else outputs.contiguous()).view(*inputs.shape[:-1], layer.out_features)
