"""Adapters merged into the base model's weights, which are read anew from its files, so that nothing ever drifts."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from peft.tuners.lora import Linear, ParamWrapper
from torch import Tensor

from pawl.components.models import nf4
from pawl.components.models.adapter import Adapter, factors
from pawl.components.models.peft_format import TRAINED


def merged_weights(
    adapter: Adapter,
    trained: Mapping[str, Tensor],
    device: torch.device,
    precision: torch.dtype = torch.float32,
    unmerged: Collection[str] = (),
) -> Iterator[tuple[str, Tensor]]:
    """Yield the policy's weights under the stock names, given the adapter's whole `trained` tensors.

    `device` adds each change in float32, and rounds the sum to `precision` unless the weight always stays in float32.
    The weights in `unmerged` come without their adapters.
    """
    quantised = set(adapter.quantised)
    for name, weight in adapter.source.stored_weights(torch.float32 if quantised else precision):
        if name in quantised:
            weight = nf4.dequantise(nf4.quantise(weight, device), weight.shape, precision)
        dtype = torch.promote_types(weight.dtype, precision)
        if name in adapter.copies:
            weight = adapter.values(adapter.copies[name], trained, weight)
        elif name in adapter.rows:
            weight, token_ids = weight.to(dtype, copy=True), adapter.rows[name].token_ids
            weight[token_ids] = adapter.values(adapter.rows_name(name), trained, weight[token_ids]).to(weight)
        elif name in adapter.layers and name not in unmerged:
            down, up = (adapter.values(adapter.name_of(x), trained).to(device) for x in adapter.matrices(name))
            weight = weight.to(device, dtype, copy=name not in quantised)  # It may be a view of the files.
            _add_change(weight, adapter.layers[name], down, up)
        yield name, weight


def is_plain_linear(layer: Any) -> bool:
    """Return whether one of peft's layers adapts an `nn.Linear`."""
    return isinstance(layer, Linear) and isinstance(layer.get_base_layer(), torch.nn.Linear)


def scaled_matrices(adapter: Adapter, weight: str, trained: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Return A and B of a linear layer's adapter in float32, with the scaling in B."""
    down, up = (adapter.values(adapter.name_of(x), trained) for x in adapter.matrices(weight))
    return down, up * adapter.layers[weight].scaling[TRAINED]


@torch.no_grad()
def _add_change(weight: Tensor, layer: Any, down: Tensor, up: Tensor) -> None:
    if isinstance(layer, ParamWrapper):  # One expert at a time, since all of them in float32 take gigabytes.
        experts = weight if weight.ndim == 3 else weight[None]
        for expert, left, right in zip(experts, *factors(layer, down, up), strict=True):
            expert.add_(left @ right, alpha=layer.scaling[TRAINED])
    else:
        with _holding(layer.lora_A[TRAINED], down), _holding(layer.lora_B[TRAINED], up):
            weight.add_(layer.get_delta_weight(TRAINED))


@contextmanager
def _holding(matrix: Any, values: Tensor) -> Iterator[None]:
    own, matrix.weight = matrix.weight, torch.nn.Parameter(values)
    try:
        yield
    finally:
        matrix.weight = own
