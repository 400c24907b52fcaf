"""A replacement for vLLM's image processor, which builds its inputs from the features that Pawl sends."""

from typing import Any

import torch
from vllm.inputs.engine import mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from .buckets import read_features


def prompt_with_images(request: dict[str, Any], model: Any) -> Any:
    """Build a prompt for vLLM's config `model`. Each run of image tokens is an item, as Idefics3 needs equal sizes."""
    images = request["images"]
    runs = [run for image in images for run in read_features(image).to(model.dtype)]
    if images[0]["grid"]:
        merged, sizes = model.hf_config.vision_config.spatial_merge_size, torch.tensor(list(map(len, runs)))
        grids = torch.tensor([[1, *(side * merged for side in image["grid"])] for image in images])
        data: dict[str, Any] = {"image_embeds": torch.cat(runs), "image_grid_thw": grids}
        fields = {
            "image_embeds": MultiModalFieldConfig.flat_from_sizes("image", sizes),
            "image_grid_thw": MultiModalFieldConfig.batched("image", keep_on_cpu=True),
        }
    else:
        data, fields = {"image_embeds": runs}, {"image_embeds": MultiModalFieldConfig.batched("image")}
    return mm_input(
        request["prompt_ids"],
        MultiModalKwargsItems.from_hf_inputs(data, fields),
        {"image": [f"{x['sha256']}-{run}" for x in images for run in range(len(x["starts"]))]},
        {"image": [PlaceholderRange(start, x["length"]) for x in images for start in x["starts"]]},
    )
