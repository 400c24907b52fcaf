"""The worker extension for a vision-language model. Each rank imports this module before it builds the model."""

from typing import Any

from vllm.model_executor.models import gemma3_mm, gemma4_mm, nano_nemotron_vl, qwen3_vl

from .vllm_worker import WeightReceiver

__all__ = ["WeightReceiver"]


def _given_features(self: Any, *, image_embeds: Any) -> list[Any]:
    return list(image_embeds)


# On finding that it has no tower, Qwen3-VL would stop taking the features that are added after its first layers.
qwen3_vl.StageMissingLayer = ()
# Gemma takes only pixels, and Nemotron takes features only of images that have one size.
gemma3_mm.Gemma3ForConditionalGeneration.embed_multimodal = _given_features
gemma4_mm.Gemma4ForConditionalGeneration.embed_multimodal = _given_features
nano_nemotron_vl.NemotronH_Nano_VL_V2.embed_multimodal = _given_features
