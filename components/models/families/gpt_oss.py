"""The gpt-oss family."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(
    ("gpt_oss",),
    megatron=MegatronLayers(sliding_window="by_layer_type"),
    tensor_plan={**{f"self_attn.{name}_proj": "colwise" for name in "qkv"}, "self_attn.o_proj": "rowwise"},
)
