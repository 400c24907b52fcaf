"""Turns the Python objects in a recipe into the plain values that a YAML file could hold."""

import os
from collections.abc import Mapping
from typing import Any


def as_plain(value: Any, dotted: str = "") -> Any:
    """Return a copy of the value of a dotted key, or of a whole recipe, that holds only plain values."""
    if isinstance(value, Mapping):
        return {name: as_plain(item, f"{dotted}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item, f"{dotted}.{index}") for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if type(value).__module__ == "numpy" else value
