"""The dense models of the Qwen3 family."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(
    ("qwen3",), megatron=MegatronLayers(sliding_window="by_layer_type"), direct_pass=True, engines_apply_adapters=True
)
