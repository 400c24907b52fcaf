"""The widths of a decoder's attention and feed-forward parts, read from a model that needs no weights."""

from dataclasses import dataclass
from typing import Any

from pawl.components.models.language_model import LanguageModel
from pawl.components.models.structure import layers_of


@dataclass(frozen=True)
class AttentionSize:
    """The numbers for each token in one attention layer, over all its heads."""

    queries: int
    keys: int
    values: int
    key_heads: int
    latent: int | None = None  # In latent attention, those from which the keys and values are expanded.


def attention_sizes(layer: Any, config: Any) -> list[AttentionSize]:
    """Return the size of a decoder layer's attention. A recurrent or feed-forward layer has none."""
    return [_size(part, config) for part in layer.children() if type(part).__name__.endswith("Attention")]


def dense_features(layer: Any, config: Any) -> int:
    """Return the inner width of a layer's feed-forward parts that every token passes, shared experts included."""
    parts = dict(layer.named_modules())
    if widths := [x.in_features for name, x in parts.items() if name.endswith("down_proj")]:
        return sum(widths)
    is_known = has_experts(layer) or "mixer" in parts  # A layer with a mixer has no second part.
    return 0 if is_known else getattr(config, "intermediate_size", None) or 4 * config.hidden_size


def has_experts(layer: Any) -> bool:
    return any(name.endswith("experts") and "shared" not in name for name, _ in layer.named_modules())


def all_attention_sizes(model: LanguageModel) -> list[AttentionSize]:
    config = model.module.config.get_text_config()
    return [size for layer in layers_of(model.module) for size in attention_sizes(layer, config)]


def _size(attention: Any, config: Any) -> AttentionSize:
    heads = getattr(config, "num_attention_heads", None) or 1
    if hasattr(attention, "kv_b_proj"):
        keys, latent = heads * attention.qk_head_dim, attention.kv_lora_rank + attention.qk_rope_head_dim
        return AttentionSize(keys, keys, heads * attention.v_head_dim, heads, latent)
    width = getattr(attention, "head_dim", None) or config.hidden_size // heads
    if groups := getattr(attention, "num_key_value_groups", None):  # Gemma 4's layers differ in this.
        key_heads = heads // groups
    else:
        key_heads = getattr(config, "num_key_value_heads", None) or heads
    return AttentionSize(heads * width, key_heads * width, key_heads * width, key_heads)
