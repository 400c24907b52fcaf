"""The Gemma 3 family."""

from pawl.components.images.gemma_formats import Gemma3Format
from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers, Path, in_sequence

_LAYERS = MegatronLayers(
    in_sequence(
        Path("input_layernorm", "self_attn", "post_attention_layernorm"),
        Path("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm"),
    ),
    norm_kind="zero_centred_rms",
    sliding_window="by_layer_type",
)
FAMILY = ModelFamily(("gemma3", "gemma3_text"), image_format=Gemma3Format, megatron=_LAYERS)
