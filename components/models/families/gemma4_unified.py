"""The Gemma 4 models that have no encoders, and read raw patches of an image."""

from pawl.components.images.gemma_formats import Gemma4UnifiedFormat
from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.gemma4 import LAYERS

FAMILY = ModelFamily(("gemma4_unified", "gemma4_unified_text"), image_format=Gemma4UnifiedFormat, megatron=LAYERS)
