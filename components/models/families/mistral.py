"""The Mistral family, and Mixtral, its mixture of experts."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(("mistral", "mixtral"), megatron=MegatronLayers(sliding_window="every_layer"), direct_pass=True)
