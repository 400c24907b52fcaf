"""The SmolVLM2 vision-language family."""

from pawl.components.images.formats import SmolVlmFormat
from pawl.components.models.families.base import ModelFamily

FAMILY = ModelFamily(("smolvlm",), image_format=SmolVlmFormat)
