"""The weights of FP8 and MXFP4 releases, which become bfloat16 when they are read.

A release is recognised by its tensors, because some quantisers leave no mark in config.json.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from pawl.components.errors import InputError

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_SCALES = ("_scale_inv", "_scale")  # Whichever its name, a scale multiplies the stored values.
_OF_ACTIVATIONS = (".input_scale", ".input_scale_ub", ".output_scale", ".activation_scale")
_OF_ATTENTION = (".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale")


@dataclass(frozen=True, eq=False)
class Dequantised:
    """A quantised weight that gives bfloat16 values when it is indexed, as a slice of a safetensors file does."""

    dtype: ClassVar[torch.dtype] = torch.bfloat16
    shape: torch.Size
    values: Tensor
    scales: Tensor
    decode: Callable[[Tensor, Tensor], Tensor]

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        first, *rest = index if isinstance(index, tuple) else (index,)
        if len(self.shape) == 3 and isinstance(first, slice):  # A rank decodes only its own experts.
            return self.decode(self.values[first], self.scales[first])[slice(None), *rest]
        return self.decode(self.values, self.scales)[index]


def dequantised(stored: Mapping[str, Tensor]) -> dict[str, Tensor | Dequantised]:
    """Return the tensors under the names of an unquantised release, without the scales. No bytes are read yet."""
    weights: dict[str, Tensor | Dequantised] = dict(stored)
    for name, values in stored.items():
        if values.dtype in _FP8:
            scale_name = next((name + ending for ending in _SCALES if name + ending in stored), None)
            if scale_name is None:
                raise InputError(f"{name} is quantised, but neither in FP8 with a scale nor in MXFP4")
            del weights[scale_name]
            weights[name] = Dequantised(values.shape, values, _as_grid(stored[scale_name], values, name), _from_fp8)
        elif (whole := name.removesuffix("_blocks")) != name and f"{whole}_scales" in stored:
            experts, rows, blocks, width = values.shape
            del weights[name], weights[f"{whole}_scales"]
            shape = torch.Size((experts, 2 * blocks * width, rows))
            weights[whole] = Dequantised(shape, values, stored[f"{whole}_scales"], _from_mxfp4)
    if not any(isinstance(weight, Dequantised) for weight in weights.values()):
        return weights
    return {name: weight for name, weight in weights.items() if not name.endswith(_OF_ACTIVATIONS + _OF_ATTENTION)}


def _as_grid(scales: Tensor, values: Tensor, name: str) -> Tensor:
    """Give the scales as many dimensions as the values, whether they are for all, for rows or for blocks."""
    grid = scales.reshape(*scales.shape, *[1] * (values.ndim - scales.ndim))
    if grid.ndim != values.ndim or not all(map(_block_size, values.shape, grid.shape)):
        raise InputError(
            f"{name} has the shape {tuple(values.shape)}, which scales of {tuple(scales.shape)} do not fit"
        )
    return grid.expand(len(values), -1, -1) if values.ndim == 3 and len(grid) == 1 else grid


def _block_size(length: int, blocks: int) -> int | None:
    """Return the power of two that divides `length` into that many blocks, of which the last may be short."""
    sizes = (1 << power for power in range(length.bit_length() + 1))
    return next((size for size in sizes if -(-length // size) == blocks), None)


def _from_fp8(values: Tensor, scales: Tensor) -> Tensor:
    """Scale the values block by block. transformers' own function refuses a short last block, which DeepSeek V3 has."""
    are_exponents = scales.dtype == torch.uint8  # As in MXFP8.
    factors = (scales.float() - 127).exp2() if are_exponents else scales.float()
    for axis, (length, blocks) in enumerate(zip(values.shape, scales.shape, strict=True)):
        if 1 < blocks < length:
            factors = factors.repeat_interleave(_block_size(length, blocks) or 1, axis).narrow(axis, 0, length)
    return values.float().mul_(factors).bfloat16()


def _from_mxfp4(blocks: Tensor, scales: Tensor) -> Tensor:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return convert_moe_packed_tensors(blocks, scales)
