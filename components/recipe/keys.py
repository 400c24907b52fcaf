"""Walking the recipe's schema by dotted key, including the classes that the registries supply."""

import typing
from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from typing import Any

from pawl.components.algorithms import ALGORITHMS
from pawl.components.config.algorithms import AlgorithmSettings
from pawl.components.config.grading import GraderSettings
from pawl.components.config.schema import Recipe
from pawl.components.config.section import IF_ABSENT, hashed_mapping
from pawl.components.engines import ENGINES
from pawl.components.rewards import ENTRIES, REWARDS
from pawl.components.rewards.entries import RewardEntry
from pawl.components.secrets import MASK, SECRET_NAME

# A key that is annotated with one of these base classes takes any class in its registry, chosen by `type`.
_REGISTRIES: dict[type, Mapping[str, type]] = {
    AlgorithmSettings: ALGORITHMS,
    GraderSettings: REWARDS,
    RewardEntry: ENTRIES,
}
# The plain keys whose value must be a name in a registry.
CHOICES: dict[str, Mapping[str, object]] = {"rollout.engine.type": ENGINES}


def alternatives(field: Field[Any]) -> tuple[Any, ...]:
    """Return the members of a field's union type, or just its type."""
    origin = typing.get_origin(field.type)
    return (field.type,) if origin in (None, tuple, dict, typing.Literal) else typing.get_args(field.type)


def sections(field: Field[Any]) -> list[Any]:
    """Return the section classes that a field may hold, alone or in a list. The first is the default."""
    found: list[Any] = []
    for option in alternatives(field):
        item = typing.get_args(option)[0] if typing.get_origin(option) is tuple else option
        found += _REGISTRIES[item].values() if item in _REGISTRIES else [item]
    return list(dict.fromkeys(filter(is_dataclass, found)))


def takes_list(field: Field[Any]) -> bool:
    return any(typing.get_origin(option) is tuple for option in alternatives(field))


def tags(variant: Any) -> tuple[str, ...]:
    """Return the values of `type` that choose this section class."""
    registered = (name for registry in _REGISTRIES.values() for name, each in registry.items() if each is variant)
    return tuple(registered) or (variant.type,)


def section_for(field: Field[Any], raw: Mapping[str, Any]) -> Any:
    """Return the section class that a field's raw mapping stands for, or None if there is no such class."""
    variants = sections(field)
    if len(variants) > 1:
        variants = [variant for variant in variants if raw.get("type", variants[0].type) in tags(variant)]
    return variants[0] if variants else None


def walk(section: Any = Recipe, prefix: str = "") -> Iterator[tuple[str, Field[Any]]]:
    """Yield every dotted key with its field. A key comes once for each class of section that has it."""
    for field in fields(section):
        yield prefix + field.name, field
        for variant in sections(field):
            yield from walk(variant, f"{prefix}{field.name}.")


def field_at(dotted: str) -> Field[Any] | None:
    """Return the field of a dotted key, or None if there is no such key. A list's items have the list's field."""
    found, variants = [], [Recipe]
    for name in (name for name in dotted.split(".") if not name.isdecimal()):
        found = [field for variant in variants for field in fields(variant) if field.name == name]
        variants = [variant for field in found for variant in sections(field)]
    return found[-1] if found else None


def is_secret_option(dotted: str) -> bool:
    """Return whether the key is a free-form option that is named like a secret. Pawl's own keys hold none."""
    name = dotted.rpartition(".")[2].replace("-", "_")
    return field_at(dotted) is None and bool(SECRET_NAME.search(name) or name.lower() in ("authorization", "cookie"))


def with_added_keys(stored: Any, section: Any = Recipe) -> Any:
    """Return a stored recipe in which each key that it lacks has its `if_absent` value, whatever its default."""
    completed = dict(stored)
    for field in fields(section):
        value = stored.get(field.name)
        if field.name not in stored and IF_ABSENT in field.metadata:
            completed[field.name] = hashed_mapping(field.metadata[IF_ABSENT])
        elif value is not None and sections(field):
            completed[field.name] = _completed(value, field)
    return completed


def _completed(value: Any, field: Field[Any]) -> Any:
    if isinstance(value, list):
        return [_completed(item, field) for item in value]
    variant = section_for(field, value) if isinstance(value, dict) else None
    return with_added_keys(value, variant) if variant else value


def without_secret_options(key: str, value: Any) -> Any:
    """Return a key's value for display, with each option masked that is named like a secret."""
    if isinstance(value, dict):
        return {name: without_secret_options(f"{key}.{name}", item) for name, item in value.items()}
    if isinstance(value, list):
        return [without_secret_options(key, item) for item in value]
    return MASK if isinstance(value, str) and is_secret_option(key) else value
