"""The Gemma 4 family."""

from pawl.components.images.gemma_formats import Gemma4Format
from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers, Path, Residual

_DENSE = Path("pre_feedforward_layernorm", "mlp", "post_feedforward_layernorm_1")
_EXPERTS = Path("pre_feedforward_layernorm_2", "experts", "post_feedforward_layernorm_2", router="router")
LAYERS = MegatronLayers(
    (
        Residual((Path("input_layernorm", "self_attn", "post_attention_layernorm"),)),
        Residual((_DENSE, _EXPERTS), "post_feedforward_layernorm"),
    ),
    output_scale="layer_scalar",
    sliding_window="by_layer_type",
    # Megatron passes only the hidden state from layer to layer. The small models E2B and E4B need more.
    lacks={
        "hidden_size_per_layer_input": "an embedding for each layer",
        "num_kv_shared_layers": "layers that reuse another layer's keys",
    },
)
FAMILY = ModelFamily(("gemma4", "gemma4_text"), image_format=Gemma4Format, megatron=LAYERS)
