"""The mixtures of experts from GLM 4.5 on, apart from those with latent attention."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(("glm4_moe",), megatron=MegatronLayers())
