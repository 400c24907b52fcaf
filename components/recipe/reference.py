"""Writes the recipe reference from the schema: `python -m pawl.components.recipe.reference > docs/recipes.md`."""

import json
import typing
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any

from pawl.components.recipe.keys import alternatives, sections, tags, walk
from pawl.components.recipe.presets import PRESETS
from pawl.components.recipe.schema import Recipe

_INTRODUCTION = """\
# Recipe reference

<!-- Generated from components/recipe/ by `python -m pawl.components.recipe.reference`. -->

A recipe is a YAML file, or the name of a shipped one (`pawl recipes` lists them). Only `model.name` and
`data.train` are required. Any key can be set on the command line, as in `train.optimizer.lr=2e-6`; there, setting
`train.steps` unsets `train.epochs` and the reverse. A path in a recipe file is looked for beside that file, then
in the current folder. Unknown keys and conflicting settings are errors.
"""
_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "boolean", tuple: "list", dict: "mapping"}
_TABLE = ("| Key | Values | Default | Meaning |", "|---|---|---|---|")
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤"}


def render() -> str:
    lines = [_INTRODUCTION]
    for top in fields(Recipe):
        lines += [f"## {top.name}\n", f"{top.metadata['description']}\n"] if sections(top) else []
        lines += [*_TABLE, *_rows(top), ""]
    lines += ["## Defaults by algorithm\n", "| `algorithm.type` | In place of the defaults above |", "|---|---|"]
    for name, preset in PRESETS.items():
        lines.append(f"| `{name}` | {', '.join(f'`{key}={_plain(value)}`' for key, value in preset.items())} |")
    return "\n".join([*lines, ""])


def _rows(top: Field[Any]) -> Iterator[str]:
    """A key that only some members of a tagged union have says which."""
    variants, owners = sections(top), defaultdict[str, list[Any]](list)
    for variant in variants or [None]:
        for dotted, field in walk(variant, f"{top.name}.") if variant else [(top.name, top)]:
            owners[f"| `{dotted}` | {_values(field)} | {_default(field)} | {field.metadata['description']}"].append(
                variant
            )
    for row, having in owners.items():
        is_partial = len(set(having)) < len(variants) and not row.startswith(f"| `{top.name}.type`")
        names = (f"`{tags(variant)[0]}`{' etc.' * (len(tags(variant)) > 1)}" for variant in dict.fromkeys(having))
        yield f"{row} For {', '.join(names)} |" if is_partial else f"{row} |"


def _values(field: Field[Any]) -> str:
    names = []
    for option in alternatives(field):
        if typing.get_origin(option) is typing.Literal:
            names += [f"`{value}`" for value in typing.get_args(option)]
        elif option is not type(None):
            names.append(_TYPE_NAMES.get(typing.get_origin(option) or option, "section"))
    bounds = [f"{sign} {field.metadata[name]}" for name, sign in _BOUNDS.items() if name in field.metadata]
    return f"{', '.join(names)} {', '.join(bounds)}".strip()


def _default(field: Field[Any]) -> str:
    if field.default is MISSING:
        return "required" if field.default_factory is MISSING else ""
    return f"`{_plain(field.default)}`"


def _plain(value: Any) -> str:
    return json.dumps(value).strip('"')


if __name__ == "__main__":
    print(render(), end="")
