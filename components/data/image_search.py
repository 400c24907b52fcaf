"""The search for images in a recipe's rows, which decides whether a multimodal release is loaded with its tower."""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from pawl.components.config.image_rules import image_keys
from pawl.components.config.images import ImageSettings
from pawl.components.config.schema import Recipe
from pawl.components.errors import InputError
from pawl.components.models.towers import image_format_in
from pawl.components.records import Row
from pawl.components.rows.columns import IMAGES, Names, matches
from pawl.components.rows.messages import IMAGE_PARTS
from pawl.components.rows.row_store import Table, cached_scan

_WRITTEN_PART = re.compile(rf"""["']type["']\s*:\s*["']({"|".join(IMAGE_PARTS)})["']""")


def needs_unstated_tower(recipe: Recipe, folder: Path, tables: Iterable[Table]) -> bool:
    """Return whether the model in `folder` reads images only when asked, and only the recipe's data asks."""
    image_format = image_format_in(folder)
    if recipe.model.vision or not (image_format and image_format.is_optional):
        return False
    columns = IMAGES if (recipe.data.images or ImageSettings()).detect_column else ()
    return bool(image_keys(recipe)) or any(_table_has_images(table, columns) for table in tables)


def _table_has_images(table: Table, columns: Names) -> bool:
    def is_found(index: int) -> bool:
        try:
            return _row_has_images(table[index], columns)
        except InputError:  # The scan of the rows reports a malformed one, or drops it.
            return False

    def search() -> np.ndarray:
        texts = (text for _, rows in table.slice(range(len(table))) for _, text in rows)
        # Every name of such a column or part has this word, so most rows of text need no parsing.
        return np.array(any(b"image" in text.lower() and is_found(index) for index, text in enumerate(texts)))

    return bool(cached_scan(len(table), lambda: ("has images", table.text_digest, columns), search))


def _row_has_images(row: Row, columns: Names) -> bool:
    """Return whether a row has an image in one of `columns`, or in a message."""
    return any(row[name] not in (None, "", [], "[]") for name in matches(row, columns)) or _holds_image(row)


def _holds_image(value: object) -> bool:
    if isinstance(value, str):  # A table's cell may hold its messages as JSON text.
        return value.startswith("[") and _WRITTEN_PART.search(value) is not None
    if isinstance(value, dict):
        is_image = value.get("type") in IMAGE_PARTS or ("role" in value and bool(value.get("images")))
        return is_image or any(map(_holds_image, value.values()))
    return isinstance(value, list) and any(map(_holds_image, value))
