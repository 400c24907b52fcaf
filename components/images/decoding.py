"""Functions that decode an image file's bytes into the picture that an image viewer would show."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from pawl.components.errors import RowError, brief

_FILE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")  # Pillow runs programs to read some others.
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)


def upright_size(content: bytes, max_pixels: int | None = None) -> tuple[int, int]:
    """Return the width and height of the image that `decode` would return. Refuse one with over `max_pixels`."""
    with _opened(content) as image:
        width, height = image.size
        # The size is checked first, since reading a PNG's EXIF decodes it. Pillow has already rotated a TIFF.
        is_allowed = not max_pixels or width * height <= max_pixels
        is_sideways = is_allowed and image.format != "TIFF" and image.getexif().get(_ORIENTATION) in _SIDEWAYS
    if not is_allowed:
        raise RowError(f"has {width} x {height} pixels, more than data.images.max_pixels ({max_pixels:,})")
    return (height, width) if is_sideways else (width, height)


def decode(content: bytes) -> Image.Image:
    """Return the first frame in RGB, rotated as its EXIF says, and on white where it is transparent."""
    with _opened(content) as stored:
        image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # Pillow would clip 16-bit values, leaving the image nearly white.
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
        with warnings.catch_warnings(action="ignore"), Image.open(io.BytesIO(content), formats=_FILE_FORMATS) as image:
            yield image
    except Image.UnidentifiedImageError:
        raise RowError(f"is damaged, or is none of {', '.join(_FILE_FORMATS)}") from None
    except Image.DecompressionBombError:
        raise RowError("has more pixels than data.images.max_pixels") from None
    except Exception as error:  # Pillow raises many exception types for a broken file.
        raise RowError(f"is damaged or cut short ({brief(error)})") from None
