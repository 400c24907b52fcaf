"""Finding the parts of a stock model."""

from typing import Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer


def layers_of(module: nn.Module) -> list[Any]:
    """The blocks that the model repeats, in order."""
    marked = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    names = getattr(module, "_no_split_modules", None) or ()
    return marked or [layer for layer in module.modules() if type(layer).__name__ in names]


def routers_of(module: nn.Module) -> list[nn.Module]:
    blocks = (dict(block.named_children()) for block in module.modules())
    return [parts[name] for parts in blocks if "experts" in parts for name in ("gate", "router") if name in parts]
