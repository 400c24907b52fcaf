"""A prompt with images, as vLLM's own processor would leave it."""

from typing import Any

import torch
from vllm.inputs.engine import mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from .buckets import read_features


def prompt_with_images(request: dict[str, Any], model: Any) -> Any:
    """`model` is vLLM's configuration of it."""
    images = request["images"]
    data: dict[str, Any] = {"image_embeds": [read_features(image).to(model.dtype) for image in images]}
    if images[0]["grid"]:
        merged = model.hf_config.vision_config.spatial_merge_size
        data["image_grid_thw"] = torch.tensor([[1, *(side * merged for side in image["grid"])] for image in images])
    fields = {name: MultiModalFieldConfig.batched("image", keep_on_cpu=name == "image_grid_thw") for name in data}
    return mm_input(
        request["prompt_ids"],
        MultiModalKwargsItems.from_hf_inputs(data, fields),
        {"image": [image["sha256"] for image in images]},
        {"image": [_range(image["places"]) for image in images]},
    )


def _range(places: list[int]) -> Any:
    span = torch.arange(places[0], places[-1] + 1)
    is_embed = torch.isin(span, torch.tensor(places)) if len(span) > len(places) else None
    return PlaceholderRange(places[0], len(span), is_embed)
