"""Which towers of a multimodal release a run holds.

A run holds only the parts that its tokens pass through, so the others take no memory and get no optimiser state. An
export takes them from the release.
"""

import json
from pathlib import Path
from typing import Any

from pawl.components.images.formats import ImageFormat
from pawl.components.models.families import family_of
from pawl.components.models.weight_files import mapped_tensors, weight_files


def image_format_in(folder: Path) -> type[ImageFormat] | None:
    """Return the image format of the model in `folder`, or None if it has no vision tower that Pawl knows."""
    try:
        config = json.loads((folder / "config.json").read_bytes())
        return family_of(config["model_type"]).image_format if config["vision_config"] else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def reads_images(folder: Path, is_asked: bool = False) -> bool:
    """Return whether a run holds the model's vision tower. Some models are language models unless the run asks."""
    image_format = image_format_in(folder)
    return image_format is not None and (is_asked or not image_format.is_optional)


def drop_unused_towers(module: Any, folder: Path, reads_images: bool) -> None:
    """Take from the stock model of `folder` its audio tower and, unless it `reads_images`, its vision tower too."""
    image_format = family_of(module.config.model_type).image_format
    if image_format is None:
        return
    for name in (*image_format.unused, *(() if reads_images else (*image_format.connector, image_format.tower))):
        path, _, attribute = name.rpartition(".")
        if hasattr(owner := dict(module.named_modules()).get(path), attribute):
            setattr(owner, attribute, None)
    files = filter(Path.exists, weight_files(folder))
    image_format.adapt(module, (name for path in files for name in mapped_tensors(path)))
