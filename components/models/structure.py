"""Functions that find the parts of a stock model, and their sizes."""

from typing import TYPE_CHECKING, Any

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from pawl.components.models.families import family_of

if TYPE_CHECKING:  # The model needs its routers, which are found with these functions.
    from pawl.components.models.language_model import LanguageModel


def layers_of(module: Any) -> list[Any]:
    """Return the decoder's layers in order. A vision tower's are left out, because not every pass needs them."""
    is_vision = hasattr(module, "config") and family_of(module.config.model_type).image_format
    return blocks_of(module.get_decoder() if is_vision else module)


def blocks_of(module: Any) -> list[Any]:
    """Return every repeated block of the module, including a vision tower's."""
    marked = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    names = getattr(module, "_no_split_modules", None) or ()
    return marked or [layer for layer in module.modules() if type(layer).__name__ in names]


def routers_of(module: nn.Module) -> list[nn.Module]:
    blocks = (dict(block.named_children()) for block in module.modules())
    return [parts[name] for parts in blocks if "experts" in parts for name in ("gate", "router") if name in parts]


def cache_bytes_per_token(model: "LanguageModel", width: int, ranks: int, keeps_latents: bool = False) -> float:
    """Return a token's cache bytes on one tensor-parallel rank. Ranks that outnumber the key-value heads copy them.

    Only attention layers count, and not the states of recurrent ones. An engine that `keeps_latents` does not expand
    latent attention's keys and values.
    """
    config, layers = model.module.config.get_text_config(), layers_of(model.module)
    attentions = [part for layer in layers for part in layer.modules() if hasattr(part, "is_causal")]
    return width * sum(_cached_numbers(x, config, ranks, keeps_latents) for x in attentions or layers)


def _cached_numbers(attention: Any, config: Any, ranks: int, keeps_latents: bool) -> float:
    if hasattr(attention, "kv_lora_rank"):
        expanded = config.num_attention_heads * (attention.qk_head_dim + attention.v_head_dim) / ranks
        return attention.kv_lora_rank + attention.qk_rope_head_dim if keeps_latents else expanded
    if hasattr(attention, "num_key_value_groups") and hasattr(attention, "head_dim"):  # These may differ by layer.
        heads = config.num_attention_heads // attention.num_key_value_groups
        return 2 * heads * attention.head_dim / min(ranks, heads)
    return 2 * attention_widths(config)[1] / min(ranks, getattr(config, "num_key_value_heads", None) or ranks)


def attention_widths(config: Any) -> tuple[int, int]:
    """Return the width of a token's queries and the width of its keys, as a mean over layers that differ."""
    if getattr(config, "is_heterogeneous", False):
        queries, keys = zip(*map(attention_widths, config.per_layer_config), strict=True)
        return sum(queries) // len(queries), sum(keys) // len(keys)
    heads = getattr(config, "num_attention_heads", None) or 1
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return heads * size, (getattr(config, "num_key_value_heads", None) or heads) * size
