"""The building blocks of a recipe: `key` declares a setting, and `Section` is the base class of a group of keys.

Sections are plain dataclasses, so compute code can use them without pydantic. Only the loader uses pydantic, to check
each value against its key's type and bounds.
"""

import json
from collections.abc import Mapping
from dataclasses import MISSING, asdict, field, fields, is_dataclass
from enum import Enum
from typing import Any

IF_ABSENT = "if_absent"


def hashed_fields(section: Any) -> dict[str, Any]:
    """Return a recipe section's values by key, without the keys that have their `if_absent` value.

    Hashes of settings name journal entries and decide whether a run may continue. So a new key declares `if_absent`,
    the value that gives the behaviour from before the key existed. Hashes leave the key out while it has that value,
    and a stored run that lacks the key is read as having that value.
    """
    values = ((key, getattr(section, key.name)) for key in fields(section))
    return {key.name: value for key, value in values if value != key.metadata.get(IF_ABSENT, MISSING)}


def hashed_mapping(value: Any) -> Any:
    """Apply `hashed_fields` at every depth, and return the dicts and lists that JSON holds."""
    if is_dataclass(value):
        value = hashed_fields(value)
    if isinstance(value, Mapping):
        return {name: hashed_mapping(item) for name, item in value.items()}
    return [hashed_mapping(item) for item in value] if isinstance(value, tuple | list) else value


class Resume(Enum):
    """What may happen to a key's value when a run is continued or forked."""

    FREE = "free"  # It may change, because the trained steps keep their meaning.
    CONTENT = "content"  # It names a file, a model or code. The name may change, since the content is hashed instead.
    NEXT_STEP = "next step"  # It may change from the next step on, and the change is announced.
    FIXED = "fixed"  # It may change only in a fork.
    STATE = "state"  # It shapes the checkpoint, so only a fork at step 0 may change it.
    NEVER = "never"  # It is part of the starting weights, so no fork may change it.


FREE, CONTENT, NEXT_STEP, FIXED, STATE, NEVER = Resume


def key(
    default: Any,
    description: str,
    *,
    resume: Resume | None = None,
    path: bool = False,
    if_absent: Any = MISSING,
    **bounds: Any,
) -> Any:
    """Declare a recipe key. `default` is a value, a factory such as a section's class, or MISSING for a required key.

    Without `resume`, the key has its section's rule. A FREE or CONTENT section gives its rule to every key within it.
    `path` marks text that may name a file, which is then looked for beside the recipe. A key that stored runs may lack
    needs `if_absent`, the value that gives the behaviour from before the key existed. `bounds` are pydantic's.
    """
    metadata = {"description": description, "resume": resume, "path": path, **bounds}
    if if_absent is not MISSING:
        metadata[IF_ABSENT] = if_absent
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


class Section:
    """The base class of the recipe and of each group of keys within it."""

    def hash_fields(self) -> dict[str, Any]:
        """Return the keys that go into hashes: all except the newer keys that have their `if_absent` value."""
        return hashed_fields(self)


class Variant(Section):
    """A section that is one of several classes. Its `type` key chooses the class."""

    type: str


# A rule (condition, prefix, names, reason): if the condition holds, the keys `prefix + name` have no effect, and a
# recipe that sets one is refused with "KEY has no effect REASON". `names` are separated by spaces.
IdleKeys = tuple[object, str, str, str]


def as_mapping(settings: Any) -> dict[str, Any]:
    """Return a section as the dicts and lists that YAML and JSON hold."""
    return asdict(settings, dict_factory=lambda items: {k: list(v) if isinstance(v, tuple) else v for k, v in items})


def is_json(value: Any) -> bool:
    """Return whether JSON can hold the value. YAML also has dates and sets, which a run's records cannot store."""
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def flatten(mapping: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Return the leaves of nested dicts by dotted key."""
    flat: dict[str, Any] = {}
    for name, value in mapping.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
