"""The dense models of the GLM 4 family."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers, Path, in_sequence

_LAYERS = MegatronLayers(
    in_sequence(
        Path("input_layernorm", "self_attn", "post_self_attn_layernorm"),
        Path("post_attention_layernorm", "mlp", "post_mlp_layernorm"),
    ),
    rotates_neighbours=True,
)
FAMILY = ModelFamily(("glm4",), megatron=_LAYERS)
