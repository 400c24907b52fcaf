"""The Nemotron models that have only attention and MLPs."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers

FAMILY = ModelFamily(("nemotron",), megatron=MegatronLayers(norm_kind="zero_centred_layer"))
