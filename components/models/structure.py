"""Finding the parts of a stock model."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from pawl.components.images.formats import FORMATS


def layers_of(module: Any) -> list[Any]:
    """The blocks that the model repeats, in order. A vision tower's are left out, as not every pass needs them."""
    is_vision = getattr(getattr(module, "config", None), "model_type", None) in FORMATS
    return blocks_of(module.get_decoder() if is_vision else module)


def blocks_of(module: Any) -> list[Any]:
    marked = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    names = getattr(module, "_no_split_modules", None) or ()
    return marked or [layer for layer in module.modules() if type(layer).__name__ in names]


def routers_of(module: nn.Module) -> list[nn.Module]:
    blocks = (dict(block.named_children()) for block in module.modules())
    return [parts[name] for parts in blocks if "experts" in parts for name in ("gate", "router") if name in parts]
