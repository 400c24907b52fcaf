"""Faster ways to compute a model's layers: FP8 products through torchao, and `torch.compile`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.slots import weight_slots
from pawl.components.models.structure import layers_of, routers_of
from pawl.components.recipe.parallelism import TorchSettings

FP8_MULTIPLE = 16  # Of every side of a product.


def use_fp8(model: LanguageModel, settings: TorchSettings, device: torch.device) -> None:
    """In the linear layers within the model's layers. Hardware that lacks FP8 gets the same rounding, slowly."""
    try:
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training
    except ImportError:
        raise InputError("train.backend.fp8 needs torchao: pip install 'pawl-rl[fp8]'") from None
    emulate = device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 9)
    config = Float8LinearConfig.from_recipe_name(settings.fp8)
    config = replace(config, emulate=emulate, pad_inner_dim=settings.tensor_parallel == 1)
    within = {part for layer in layers_of(model.module) for part in layer.modules()} - set(routers_of(model.module))
    chosen = {x for x in within if type(x) is nn.Linear and not any(side % FP8_MULTIPLE for side in x.weight.shape)}
    if not chosen:
        raise InputError(
            f"train.backend.fp8: the model has no linear layer whose sides are multiples of {FP8_MULTIPLE}"
        )
    convert_to_float8_training(model.module, module_filter_fn=lambda part, _: part in chosen, config=config)
    model.slots = weight_slots(model.module)


@contextmanager
def without_fp8(module: nn.Module) -> Iterator[None]:
    """For comparing two passes, which FP8 would scale and round differently."""
    linears: list[Any] = [part for part in module.modules() if type(part).__name__ == "Float8Linear"]
    for linear in linears:
        linear.forward = partial(nn.Linear.forward, linear)
    try:
        yield
    finally:
        for linear in linears:
            del linear.forward


def compile_layers(module: nn.Module) -> None:
    """The layers share their compiled code, and every row has another length."""
    for layer in layers_of(module):
        layer.forward = torch.compile(layer.forward, dynamic=True)
