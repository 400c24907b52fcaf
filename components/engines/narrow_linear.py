"""A faster matrix product for the few rows of a decoding step on CPU."""

from functools import partial

import torch
from torch import Tensor, nn

_NARROW = range(8, 129)


def speed_up_narrow_batches(module: nn.Module) -> None:
    """With few rows, MKL computes `W @ x.T` about half again as fast as the usual `x @ W.T`."""
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = partial(_linear, layer)  # type: ignore[method-assign]


def _linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    if inputs.numel() // layer.in_features not in _NARROW:
        return nn.functional.linear(inputs, layer.weight, layer.bias)
    outputs = (layer.weight @ inputs.reshape(-1, layer.in_features).T).T.contiguous()
    if layer.bias is not None:
        outputs += layer.bias
    return outputs.view(*inputs.shape[:-1], layer.out_features)
