"""From an image file's bytes to what a person would see. Faults are `ValueError`s."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pawl.components.errors import brief

FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow reads some others by running programs.
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


def upright_size(content: bytes, max_pixels: int | None = None) -> tuple[int, int]:
    """The width and height that `decode` gives."""
    with _opened(content) as image:
        width, height = image.size
        # Looking for a PNG's EXIF decodes it, and a TIFF has been turned already.
        is_allowed = not max_pixels or width * height <= max_pixels
        is_sideways = is_allowed and image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _SIDEWAYS
    if not is_allowed:
        raise ValueError(f"has {width} x {height} pixels, more than data.images.max_pixels ({max_pixels:,})")
    return (height, width) if is_sideways else (width, height)


def decode(content: bytes) -> Image.Image:
    """The first frame in RGB, turned as its EXIF says, and on white where it is transparent."""
    with _opened(content) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow would clip, which leaves nearly all of it white.
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def as_png(image: Image.Image) -> bytes:
    image, buffer = ImageOps.exif_transpose(image), io.BytesIO()
    (image if image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16") else image.convert("RGB")).save(buffer, "PNG")
    return buffer.getvalue()


@contextmanager
def _opened(content: bytes) -> Iterator[Any]:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError:
        raise ValueError(f"is damaged, or is none of {', '.join(FORMATS)}") from None
    except Image.DecompressionBombError:
        raise ValueError("has more pixels than data.images.max_pixels") from None
    except Exception as error:  # Pillow raises many types for one fault: the file is broken.
        raise ValueError(f"is damaged or cut short ({brief(error)})") from None
