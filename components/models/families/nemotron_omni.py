"""The Nemotron Omni family: a Nemotron-H decoder with towers for images and audio."""

from typing import Any

from pawl.components.images.nemotron_format import NemotronOmniFormat
from pawl.components.models.families.base import ModelFamily

_TYPE = "nemotron_h_omni"
_PART_TYPES = {"llm_config": "nemotron_h", "vision_config": "radio", "sound_config": "parakeet_encoder"}


def _for_transformers(config: dict[str, Any]) -> dict[str, Any]:
    """Name transformers' own classes in a release's configuration, which names code that comes with the release."""
    if config["model_type"] == _TYPE:
        return config

    def typed(part: dict[str, Any], model_type: str) -> dict[str, Any]:
        return {name: value for name, value in part.items() if name != "auto_map"} | {"model_type": model_type}

    parts = {name: typed(config[name], model_type) for name, model_type in _PART_TYPES.items() if config.get(name)}
    return typed(config, _TYPE) | parts | {"architectures": ["NemotronH_Omni_Reasoning_V3"]}


FAMILY = ModelFamily(
    (_TYPE, "NemotronH_Nano_Omni_Reasoning_V3", "NemotronH_Super_Omni_Reasoning_V3"),
    image_format=NemotronOmniFormat,
    native_config=_for_transformers,
)
