"""Generates the recipe reference from the schema: `python -m pawl.components.recipe.reference > docs/recipes.md`."""

import json
import typing
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any

from pawl.components.algorithms import ALGORITHMS
from pawl.components.config.data import RowSettings
from pawl.components.config.schema import Recipe
from pawl.components.recipe.keys import CHOICES, alternatives, sections, tags, takes_list
from pawl.components.recipe.presets import preset_of
from pawl.components.recipe.resume_rules import resume_rule
from pawl.components.rewards.entries import RewardEntry

_INTRODUCTION = """\
# Recipe reference

<!-- Generated from the schema by `python -m pawl.components.recipe.reference`. -->

A recipe is a YAML file, or the name of a shipped one (`pawl recipes` lists them). Only `model.name` and
`data.train` are required. Any key can be set on the command line, as in `train.optimizer.lr=2e-6`; there, setting
`train.steps` unsets `train.epochs` and the reverse. A path in a recipe file is looked for beside that file, then
in the current folder. Unknown keys and conflicting settings are errors.

The Resume column says whether a key may change once a run has begun:

- **free**: it may change.
- **content**: the name may change, but Pawl compares the content. Only a reward's content may change without a fork.
- **next step**: it may change from the next step on, and Pawl announces the change.
- **fixed**: it may change only in a fork.
- **state**: it shapes the checkpoint, so only a fork at step 0 may change it.
- **never**: no fork may change it.
"""
_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "boolean", tuple: "list", dict: "mapping"}
_TABLE = "Key | Values | Default | Resume | Meaning\n---|---|---|---|---"
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤", "lt": "<"}
# Sections whose keys are listed only under another section, which has the same ones.
_SAME_AS = {
    "data.validation": "data.train",
    "data.train.environment": "environment",
    "algorithm.critic.optimizer": "train.optimizer",
    "algorithm.critic.schedule": "train.schedule",
}


def render() -> str:
    """Return the text of `docs/recipes.md`."""
    lines = [_INTRODUCTION, _TABLE, *(_row(top.name, top) for top in fields(Recipe) if not sections(top)), ""]
    for top in filter(sections, fields(Recipe)):
        lines += [f"## {top.name}\n", f"{top.metadata['description']}\n", *_tables(top.name, top)]
    lines += ["## Defaults by algorithm\n", "`algorithm.type` | Defaults that replace those above\n---|---"]
    for name in filter(preset_of, ALGORITHMS):
        lines.append(f"`{name}` | {', '.join(f'`{key}={_plain(value)}`' for key, value in preset_of(name).items())}")
    return "\n".join([*lines, ""])


def _tables(name: str, field: Field[Any]) -> Iterator[str]:
    """Yield a section's keys. If it has several types, yield one table for each set of types that share keys."""
    variants, owners = sections(field), dict[str, list[Any]]()
    for variant in variants:
        for row in _rows(variant, name, {f"{name}.type": variant.type} if len(variants) > 1 else {}):
            owners.setdefault(row, []).append(variant)
    if len(variants) > 1:
        yield f"`{name}.type` | Meaning\n---|---"
        yield from (f"{_names(tags(x))} | {x.__dataclass_fields__['type'].metadata['description']}" for x in variants)
        yield f"\nThe default is `{variants[0].type}`. The type's resume rule is {resume_rule(name, {}).value}.\n"
    for having in dict.fromkeys(map(tuple, owners.values())):
        if len(having) < len(variants):
            yield f"With `{name}.type` {_names([tag for variant in having for tag in tags(variant)])}:\n"
        yield from (_TABLE, *(row for row, each in owners.items() if tuple(each) == having), "")
    for inner in fields(variants[0]):
        if len(sections(inner)) > 1:
            yield from _tables(f"{name}.{inner.name}", inner)


def _rows(section: Any, name: str, types: dict[str, str]) -> Iterator[str]:
    for field in fields(section):
        key, inner = f"{name}.{field.name}", sections(field)
        is_inherited = name == "data.train" and field.name in RowSettings.__dataclass_fields__
        if key not in types and not is_inherited:
            yield _row(key, field, types)
        if len(inner) == 1 and key not in _SAME_AS:
            yield from _rows(inner[0], key, types)
        elif inner and issubclass(inner[0], RewardEntry):  # Their other keys are those of the reward types.
            yield from _rows(RewardEntry, f"{key}.0", types)


def _row(key: str, field: Field[Any], types: dict[str, str] | None = None) -> str:
    meaning = field.metadata["description"]
    if key in _SAME_AS:
        meaning += f" It has the keys of `{_SAME_AS[key]}`."
    elif key == "data.train":
        meaning += " A dataset may also set the keys above for itself."
    default = f"`{_plain(field.default)}`" if field.default is not MISSING else ""
    if field.default is field.default_factory is MISSING:
        default = "required"
    values = _names(CHOICES[key]) if key in CHOICES else _values(field)
    return f"`{key}` | {values} | {default} | {resume_rule(key, types or {}).value} | {meaning}"


def _values(field: Field[Any]) -> str:
    if inner := sections(field):
        is_list = takes_list(field)
        return "section" if not is_list else "section or list" if inner[0] in alternatives(field) else "list"
    names = []
    for option in alternatives(field):
        if typing.get_origin(option) is typing.Literal:
            names.append(_names(typing.get_args(option)))
        elif option is not type(None):
            names.append(_TYPE_NAMES[typing.get_origin(option) or option])
    bounds = [f"{sign}{field.metadata[name]}" for name, sign in _BOUNDS.items() if name in field.metadata]
    return f"{', '.join(names)} {', '.join(bounds)}".strip()


def _names(values: Any) -> str:
    return ", ".join(f"`{value}`" for value in values)


def _plain(value: Any) -> str:
    return json.dumps(value).strip('"')


if __name__ == "__main__":
    print(render(), end="")
