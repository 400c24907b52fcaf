"""What the sections of a recipe are made of.

They are plain dataclasses so that compute code can take them without pydantic. The loader hands them to pydantic,
which reads the bounds from each field's metadata.
"""

from dataclasses import field
from typing import Any, ClassVar


def key(default: Any, description: str, *, path: bool = False, **bounds: Any) -> Any:
    """A recipe key. `path` marks text that may name a file, which is then found relative to the recipe."""
    metadata = {"description": description, "path": path, **bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section:
    __pydantic_config__: ClassVar[dict[str, Any]] = {"extra": "forbid", "allow_inf_nan": False}
