"""The Qwen2-VL, Qwen2.5-VL and Qwen3-VL vision-language families."""

from pawl.components.images.formats import QwenFormat
from pawl.components.models.families.base import ModelFamily

FAMILY = ModelFamily(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), image_format=QwenFormat)
