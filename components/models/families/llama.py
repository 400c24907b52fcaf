"""The Llama family up to Llama 3, and models such as SmolLM2 that use its architecture."""

from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.megatron_layers import MegatronLayers
from pawl.components.models.families.qwen2 import warn_of_r1_distillation

FAMILY = ModelFamily(
    ("llama",),
    megatron=MegatronLayers(),
    warnings=warn_of_r1_distillation,
    direct_pass=True,
    engines_apply_adapters=True,
)
