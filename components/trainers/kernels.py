"""Other ways to compute a model's layers: FP8 products through torchao, `torch.compile` and recomputation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from pawl.components.config.parallelism import TorchSettings
from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.structure import layers_of, routers_of

FP8_MULTIPLE = 16  # Every dimension of an FP8 matrix product must be a multiple of this.


def use_fp8(model: LanguageModel, settings: TorchSettings, device: torch.device) -> None:
    """Convert the linear layers within the decoder's layers to FP8. Hardware that lacks FP8 emulates it, slowly."""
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
        raise InputError(f"no linear layer has sides that are multiples of {FP8_MULTIPLE}", key="train.backend.fp8")
    convert_to_float8_training(model.module, module_filter_fn=lambda part, _: part in chosen, config=config)
    model.slots = weight_slots(model.module)


@contextmanager
def without_fp8(module: nn.Module) -> Iterator[None]:
    """Switch FP8 off while two passes are compared, because it would scale and round them differently."""
    linears: list[Any] = [part for part in module.modules() if type(part).__name__ == "Float8Linear"]
    for linear in linears:
        linear.forward = partial(nn.Linear.forward, linear)
    try:
        yield
    finally:
        for linear in linears:
            del linear.forward


def compile_layers(module: nn.Module) -> None:
    """Compile each layer apart, so that all share their code, and with dynamic shapes, as rows differ in length."""
    # Otherwise a layer whose router has hooks would reuse the code of one without, such as the reference model's.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    for layer in layers_of(module):
        layer.forward = partial(_unless_sampling, torch.compile(layer.forward, dynamic=True), layer.forward)


def _unless_sampling(compiled: Callable[..., Any], plain: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Skip the compiled code in an engine that shares the layers, which would use up torch's recompilations."""
    return (plain if torch.is_inference_mode_enabled() else compiled)(*args, **kwargs)
