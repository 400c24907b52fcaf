"""The rounding of weights to the compute precision, and the float32 values from which they were rounded."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from pawl.components.errors import InputError
from pawl.components.models.weight_files import stored_tensors

# Maps a tensor that a model computes with to its float32 values. A tensor that is absent lost nothing by rounding.
Unrounded = dict[Tensor, Tensor]


def is_stored_in_bfloat16(folder: Path) -> bool:
    """Return whether bfloat16 holds all the folder's weights exactly, as it does for most published models."""
    types = {tensor.dtype for tensor in stored_tensors(folder).values()}
    return not any(dtype.is_floating_point for dtype in types - {torch.bfloat16})


def float32_parameters(module: Any) -> set[Tensor]:
    """Return the parameters that always compute in float32: a score head, and those that transformers names."""
    stock_names = ((name.replace(".base_layer.", "."), x) for name, x in module.named_parameters())  # peft adds that.
    return {parameter for name, parameter in stock_names if stays_in_float32(module, name, torch.bfloat16)}


def stays_in_float32(module: Any, name: str, dtype: torch.dtype) -> bool:
    """Return whether a weight of a model in `dtype` is float32 even so. For float16, transformers names more."""
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    patterns = (pattern.replace("*", ".*") for each in lists for pattern in getattr(module, each, None) or ())
    return name.startswith("score.") or any(re.search(pattern, name) for pattern in patterns)


def rounded_for_export(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a weight in `dtype`, or raise `InputError` if one of its numbers would become infinite."""
    rounded = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if rounded is tensor or tensor.is_meta or not rounded.isinf().any():
        return rounded
    if len(large := tensor[rounded.isinf() & tensor.isfinite()]):
        kind, largest = str(dtype).removeprefix("torch."), torch.finfo(dtype).max
        problem = f"{name} holds {large.abs().max():.6g}, and {kind} only numbers up to {largest:.6g}"
        raise InputError(problem, key="--precision", hint="Choose bfloat16 or float32.")
    return rounded


def round_parameters(module: nn.Module, dtype: torch.dtype, only_frozen: bool = False) -> Unrounded:
    """Bring the parameters to `dtype` in place. Buffers stay, since rounded rotary frequencies would be wrong."""
    kept, unrounded = float32_parameters(module), Unrounded()
    for parameter in module.parameters():
        is_kept = parameter in kept or not parameter.is_floating_point() or (only_frozen and parameter.requires_grad)
        if parameter.dtype != dtype and not is_kept:
            unrounded[parameter], parameter.data = parameter.data, parameter.data.to(dtype)
    return unrounded


def as_gradient_leaf(computed: Tensor) -> Tensor:
    """Return a leaf tensor with the values of `computed`, which sums the gradients of many passes in float32."""
    leaf = computed.detach()
    if computed.requires_grad:
        leaf.requires_grad_().grad_dtype = torch.promote_types(leaf.dtype, torch.float32)
    return leaf
