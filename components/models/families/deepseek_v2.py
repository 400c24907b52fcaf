"""The DeepSeek V2 family."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(("deepseek_v2",), megatron=MegatronLayers(rotates_neighbours=True))
