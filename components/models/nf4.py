"""QLoRA's frozen weights: 4-bit NormalFloat in blocks of 64, which bitsandbytes multiplies with and expands.

A weight becomes one vector of bytes, its codes and then its blocks' float32 scales, so that it is sharded and offloaded
like any other parameter. Reading the layer's attribute expands it, which only fused experts need.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.checkpoint import checkpoint

from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.named_weights import WeightSlot
from pawl.components.models.offline_import import import_bitsandbytes
from pawl.components.models.precision import float32_parameters
from pawl.components.models.structure import layers_of, routers_of

BLOCK = 64
_QUANTISED_AT_ONCE = 1 << 24  # This bounds the float32 copies on the device.
_EXPANDED_AT_ONCE = 1 << 30  # bitsandbytes counts elements in 32 bits.
_KEY = "model.lora.base"


def quantisable_weights(model: LanguageModel) -> list[str]:
    """Name the weights of a stock model that go into 4 bits: the linear layers and experts of the decoder's layers."""
    if import_bitsandbytes() is None:
        raise InputError("nf4 needs bitsandbytes", key=_KEY, hint="pip install 'pawl-rl[qlora]'")
    within = {part for layer in layers_of(model.module) for part in layer.modules()}
    within -= {part for router in routers_of(model.module) for part in router.modules()}
    wide = float32_parameters(model.module)

    def is_quantisable(name: str, slot: WeightSlot) -> bool:
        weight = slot.tensor
        is_linear = type(slot.owner) is nn.Linear and weight.ndim == 2
        is_experts = name.endswith(f".experts.{slot.attribute}") and weight.ndim == 3
        is_plain = slot.owner in within and len(slot.names) == 1 and weight not in wide
        return (is_linear or is_experts) and is_plain and weight.numel() % BLOCK == 0

    if not (names := [name for name, slot in model.slots.items() if is_quantisable(name, slot)]):
        raise InputError(f"this model has no linear layers that blocks of {BLOCK} numbers divide", key=_KEY)
    return names


def quantise(weight: Tensor, device: torch.device) -> Tensor:
    """Return a weight's bytes on `device`.

    bitsandbytes has other code for each kind of device. This rounds alike on all, so an export has the run's own base.
    """
    levels = import_bitsandbytes().functional.get_4bit_type("nf4", device=device)
    packed = torch.empty(packed_size(weight.numel()), dtype=torch.uint8, device=device)
    codes, scales = _parts(packed, weight.numel())
    size, midpoints = _QUANTISED_AT_ONCE, (levels[:-1] + levels[1:]) / 2
    pieces = weight.detach().reshape(-1).split(size), codes.split(size // 2), scales.split(size // BLOCK)
    for values, their_codes, their_scales in zip(*pieces, strict=True):
        blocks = values.to(device).float().view(-1, BLOCK)
        their_scales.copy_(blocks.abs().amax(1))
        scaled = blocks * their_scales.clamp(min=1e-38).reciprocal()[:, None]
        pairs = torch.bucketize(scaled, midpoints, out_int32=True).to(torch.uint8).view(-1, 2)
        their_codes.copy_(pairs[:, 0] << 4 | pairs[:, 1])
    return packed


def dequantise(packed: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    if packed.is_meta:
        return packed.new_empty(shape, dtype=dtype)
    (codes, scales), size = _parts(packed, math.prod(shape)), _EXPANDED_AT_ONCE
    pieces = [
        torch.ops.bitsandbytes.dequantize_4bit(x, their_scales, BLOCK, "nf4", (len(their_scales), BLOCK), dtype)
        for x, their_scales in zip(codes.split(size // 2), scales.split(size // BLOCK), strict=True)
    ]
    return (pieces[0] if len(pieces) == 1 else torch.cat(pieces)).view(shape)


def packed_size(numbers: int) -> int:
    return numbers // 2 + numbers // BLOCK * 4


class Nf4Weight(nn.Module):
    """The parametrization that expands a weight's bytes. `adapt` adds the change of an adapter that has no layer."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        super().__init__()
        self.shape, self.dtype = shape, dtype
        self.adapt: Callable[[Tensor], Tensor] = lambda weight: weight

    def forward(self, packed: Tensor) -> Tensor:
        return self.adapt(dequantise(packed, self.shape, self.dtype))


def hold_in_nf4(module: nn.Module, name: str, slot: WeightSlot, dtype: torch.dtype) -> Nf4Weight:
    """Replace a weight on the meta device by its bytes, and have its layer compute without keeping it expanded."""
    owner: Any = slot.owner
    weight = Nf4Weight(slot.tensor.shape, dtype)
    blank = slot.tensor.new_empty(packed_size(slot.tensor.numel()), dtype=torch.uint8)
    setattr(owner, slot.attribute, nn.Parameter(blank, requires_grad=False))
    parametrize.register_parametrization(owner, slot.attribute, weight, unsafe=True)
    if isinstance(owner, nn.Linear):
        owner.forward = partial(_multiply, import_bitsandbytes(), owner, weight)  # type: ignore[method-assign]
    else:  # The outermost module may be peft's, which cannot add to a weight that is already parametrized.
        outermost = module.get_submodule(name.rpartition(".")[0])
        if getattr(outermost.forward, "func", None) is not _run_experts:  # The experts have several weights.
            outermost.forward = partial(_run_experts, owner.forward if outermost is owner else owner)
    return weight


def bytes_of(slot: WeightSlot) -> Tensor | None:
    """Return the parameter that holds a weight in NF4, or None for any other weight."""
    owner: Any = slot.owner
    return (
        owner.parametrizations[slot.attribute].original if parametrize.is_parametrized(owner, slot.attribute) else None
    )


def _parts(packed: Tensor, numbers: int) -> tuple[Tensor, Tensor]:
    return packed[: numbers // 2], packed[numbers // 2 :].view(torch.float32)


def _multiply(library: Any, layer: Any, weight: Nf4Weight, inputs: Tensor) -> Tensor:
    codes, scales = _parts(layer.parametrizations["weight"].original, math.prod(weight.shape))
    state = library.functional.QuantState(scales, weight.shape, blocksize=BLOCK, quant_type="nf4", dtype=weight.dtype)
    return library.matmul_4bit(inputs, codes, state, bias=layer.bias)


def _run_experts(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run the experts again in the backward pass, for which autograd would keep every layer's expanded weights."""

    def run(*args: Any) -> Any:
        with parametrize.cached():
            return forward(*args, **kwargs)

    return checkpoint(run, *args, use_reentrant=False) if torch.is_grad_enabled() else run(*args)
