"""The SmolLM3 family."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(("smollm3",), megatron=MegatronLayers(sliding_window="by_layer_type"))
