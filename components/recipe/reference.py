"""Writes the recipe reference from the schema: `python -m pawl.components.recipe.reference > docs/recipes.md`."""

import json
import typing
from collections.abc import Iterator
from dataclasses import MISSING, Field, fields
from typing import Any

from pawl.components.recipe.keys import alternatives, sections, walk
from pawl.components.recipe.schema import Recipe

_INTRODUCTION = """\
# Recipe reference

<!-- Generated from components/recipe/schema.py by `python -m pawl.components.recipe.reference`. -->

A recipe is a YAML file, or the name of a shipped one (`quickstart`, `gsm8k`). Only `model.name` and `data.train`
are required. Any key can be set on the command line, as in `train.optimizer.lr=2e-6`; there, setting
`train.steps` unsets `train.epochs` and the reverse. A path in a recipe file is looked for beside that file, then
in the current folder. Unknown keys and conflicting settings are errors.
"""
_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "boolean", tuple: "list", dict: "mapping"}
_BOUNDS = {"ge": "≥", "gt": ">", "le": "≤"}


def render() -> str:
    lines = [_INTRODUCTION]
    for top in fields(Recipe):
        lines += [f"## {top.name}\n", f"{top.metadata['description']}\n"] if sections(top) else []
        lines += ["| Key | Values | Default | Meaning |", "|---|---|---|---|", *dict.fromkeys(_rows(top)), ""]
    return "\n".join(lines)


def _rows(top: Field[Any]) -> Iterator[str]:
    nested = [item for variant in sections(top) for item in walk(variant, f"{top.name}.")]
    for dotted, field in nested or [(top.name, top)]:
        yield f"| `{dotted}` | {_values(field)} | {_default(field)} | {field.metadata['description']} |"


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
    return f"`{json.dumps(field.default).strip(chr(34))}`"


if __name__ == "__main__":
    print(render(), end="")
