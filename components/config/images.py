"""The recipe's keys for images, and for the models that read them."""

from dataclasses import dataclass
from typing import Any, Literal

from pawl.components.config.section import Section, key

ModelPart = Literal["tower", "connector", "language"]


@dataclass(frozen=True, kw_only=True)
class VisionSettings(Section):
    freeze: tuple[ModelPart, ...] = key((), "The parts that are not trained and get no adapters.")
    processor: dict[str, Any] = key(dict, "Changes to the image processor, such as `{do_image_splitting: false}`.")


@dataclass(frozen=True, kw_only=True)
class ImageSettings(Section):
    max_pixels: int = key(50_000_000, "A larger image is refused before it is decoded.", ge=1, le=89_000_000)
    max_mb: float = key(32.0, "An image with a larger file is refused.", gt=0)
    allow_remote: bool = key(False, "Fetch images that are given as `http` or `https` URLs.")
    detect_column: bool = key(True, "Take a column with a name such as `image` for images.", if_absent=True)
