"""The Idefics3 vision-language family, which includes the first SmolVLM."""

from pawl.components.images.formats import Idefics3Format
from pawl.components.models.families.base import ModelFamily

FAMILY = ModelFamily(("idefics3",), image_format=Idefics3Format)
