"""The Qwen3.5 family, which thinks at length."""

from pawl.components.images.formats import Qwen35Format
from pawl.components.models.families.base import ModelFamily
from pawl.components.models.families.qwen3_next import LAYERS

FAMILY = ModelFamily(
    ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    image_format=Qwen35Format,
    megatron=LAYERS,
    thinking_tokens=8192,
)
