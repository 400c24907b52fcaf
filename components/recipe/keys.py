"""Walking the schema by dotted key."""

import json
import typing
from collections.abc import Iterator
from dataclasses import Field, asdict, fields, is_dataclass
from typing import Any

from pawl.components.recipe.schema import Recipe


def alternatives(field: Field[Any]) -> tuple[Any, ...]:
    """The members of a field's union type, or just its type."""
    origin = typing.get_origin(field.type)
    return (field.type,) if origin in (None, tuple, dict, typing.Literal) else typing.get_args(field.type)


def sections(field: Field[Any]) -> list[Any]:
    """The sections that a field may hold, alone or in a list: none for a plain value, several for a tagged union."""
    items = (typing.get_args(x)[0] if typing.get_origin(x) is tuple else x for x in alternatives(field))
    return list(dict.fromkeys(filter(is_dataclass, items)))


def takes_list(field: Field[Any]) -> bool:
    return any(typing.get_origin(option) is tuple for option in alternatives(field))


def tags(variant: Any) -> tuple[str, ...]:
    """The values of `type` that choose this member of a tagged union."""
    return typing.get_args(variant.__dataclass_fields__["type"].type)


def walk(section: Any = Recipe, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    for field in fields(section):
        yield prefix + field.name, field
        for variant in sections(field):
            yield from walk(variant, f"{prefix}{field.name}.")


def as_mapping(settings: Any) -> dict[str, Any]:
    """Settings as the dicts and lists that YAML and JSON hold."""
    return asdict(settings, dict_factory=lambda items: {k: list(v) if isinstance(v, tuple) else v for k, v in items})


def is_json(value: Any) -> bool:
    """YAML also has dates and sets, which a run's records cannot hold."""
    try:
        json.dumps(value)
    except (TypeError, ValueError):
        return False
    return True


def flatten(mapping: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in mapping.items():
        flat |= flatten(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat
