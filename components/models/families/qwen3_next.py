"""The Qwen3-Next family, which mixes gated delta-net layers with attention."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import ATTENTION, MLP, MegatronLayers, Path, in_sequence

LAYERS = MegatronLayers(
    in_sequence(Path("input_layernorm", "linear_attn"), ATTENTION, MLP), norm_kind="zero_centred_rms"
)
FAMILY = ModelFamily(("qwen3_next",), megatron=LAYERS)
