"""The `environment.type` of a raw recipe: the one that its keys imply, and what happens when an override changes it."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

from pawl.components.config.schema import Recipe
from pawl.components.recipe.keys import section_for

_IMPLIED = {"function": "python", "episode": "episode"}
_FIELD = Recipe.__dataclass_fields__["environment"]


def with_type(environment: Any) -> Any:
    """Return a raw environment with the `type` that its other keys imply, if it states none."""
    implied = [kind for name, kind in _IMPLIED.items() if isinstance(environment, dict) and name in environment]
    return {"type": implied[0]} | environment if implied else environment


def switch_environment(raw: dict[str, Any], overrides: Sequence[str]) -> None:
    """If the overrides choose another `environment.type`, drop the keys and the defaults that only the old one has.

    `environment.function=...` chooses `python`, unless the old type has that key too.
    """
    if not isinstance(raw.get("environment"), dict):
        return
    given = raw["environment"] = with_type(raw["environment"])
    if not (old := section_for(_FIELD, given)):
        return
    keys, known = {text.partition("=")[0] for text in overrides}, {field.name for field in fields(old)}
    chosen = [kind for name, kind in _IMPLIED.items() if f"environment.{name}" in keys and name not in known]
    chosen += [text.partition("=")[2] for text in overrides if text.startswith("environment.type=")]
    if chosen and (new := section_for(_FIELD, {"type": chosen[-1]})) and new is not old:
        shared = {field.name for field in fields(new)}
        for field in fields(old):
            if field.name not in shared or given.get(field.name) == field.default:
                given.pop(field.name, None)
        given["type"] = chosen[-1]
