"""The models that a recipe names: the policy, teachers, the critic, reward models, drafters and their tokenizers."""

from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from typing import Any

from pawl.components.config.data import DataSource
from pawl.components.config.schema import Recipe

_MODEL_FIELDS = ("name", "model", "tokenizer")


def named_models(recipe: Recipe) -> dict[str, str]:
    """Return each model's name by its dotted key."""
    found: dict[str, str] = {}
    with_models(recipe, found.setdefault)
    return found


def with_models(recipe: Recipe, rename: Callable[[str, str], str]) -> Recipe:
    """Return the recipe with `rename(key, name)` in place of each model's name."""
    renamed: Recipe = _renamed(recipe, "", rename)
    return renamed


def _renamed(value: Any, prefix: str, rename: Callable[[str, str], str]) -> Any:
    if isinstance(value, tuple):
        return tuple(_renamed(item, f"{prefix}{index}.", rename) for index, item in enumerate(value))
    if not is_dataclass(value) or isinstance(value, type):
        return value
    changes = {}
    for field in fields(value):
        old, key = getattr(value, field.name), prefix + field.name
        is_model = field.name in _MODEL_FIELDS and field.metadata.get("path") and not isinstance(value, DataSource)
        new = rename(key, old) if is_model and old else _renamed(old, f"{key}.", rename)
        if new != old:
            changes[field.name] = new
    return replace(value, **changes) if changes else value
