"""From a YAML file or a mapping, plus `key=value` overrides, to a checked recipe."""

import copy
import difflib
import os
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any

import pydantic
import yaml

from pawl.components.data.text import read_text
from pawl.components.errors import InputError
from pawl.components.recipe.data import DataSource
from pawl.components.recipe.keys import alternatives, sections, tags, takes_list, walk
from pawl.components.recipe.presets import apply_preset
from pawl.components.recipe.rules import conflicts
from pawl.components.recipe.schema import Recipe

DEFAULT_STEPS = 100
_FIELDS = dict(walk())
_OTHER_LENGTH = {"train.steps": "epochs", "train.epochs": "steps"}


def load_recipe(source: Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """Paths in a file are looked for beside it first; those in a mapping or an override, in the current folder."""
    name = str(source) if isinstance(source, Path) else "recipe"
    raw = _parse_yaml(read_text(source), name) if isinstance(source, Path) else copy.deepcopy(dict(source))
    if not isinstance(raw, dict):
        raise InputError(f"{name}: a recipe is a mapping of sections, such as model and data")
    if isinstance(source, Path):
        _resolve_paths(raw, source.parent)
    for override in overrides:
        _apply_override(raw, override)
    _resolve_paths(raw, Path.cwd())
    apply_preset(raw)

    problems = _tidy(raw, Recipe, "")
    if not problems:
        try:
            recipe = pydantic.TypeAdapter(Recipe).validate_python(raw)
            problems = list(conflicts(recipe))
        except pydantic.ValidationError as error:
            problems = [_describe(detail) for detail in error.errors()]
    if problems:
        raise InputError("\n".join(f"{name}: {problem}" for problem in problems))
    if not recipe.train.steps and not recipe.train.epochs:
        recipe = replace(recipe, train=replace(recipe.train, steps=DEFAULT_STEPS))
    return recipe


class _RecipeLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """PyYAML lets a repeated key silently replace the first, which here would drop a whole section."""
        seen = set()
        for key_node, _ in node.value:
            if str(key_node.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key_node.value} is given twice", problem_mark=key_node.start_mark)
            seen.add(str(key_node.value))
        return super().construct_mapping(node, deep)

    def construct_whole_number(self, node: yaml.ScalarNode) -> int | str:
        """YAML reads 1:00:00:00 as a number in base 60, but a day has 24 hours."""
        return node.value if ":" in node.value else self.construct_yaml_int(node)


_RecipeLoader.add_constructor("tag:yaml.org,2002:int", _RecipeLoader.construct_whole_number)


def _parse_yaml(text: str, name: str) -> Any:
    try:
        return yaml.load(text, _RecipeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{name}{line}: not valid YAML: {error.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid YAML: {error}") from None


def _apply_override(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise InputError(f"{override!r} is not an override: write key=value, as in train.steps=20")
    field = _FIELDS.get(dotted)
    is_text = field is not None and str in alternatives(field) and text not in ("null", "")
    *parents, last = dotted.split(".")
    section = raw
    for depth, parent in enumerate(parents):
        if _is_shorthand(section.get(parent), _FIELDS.get(".".join(parents[: depth + 1]))):
            section[parent] = {"name": section[parent]}
        elif not isinstance(section.get(parent), dict):
            section[parent] = {}
        section = section[parent]
    section[last] = text if is_text else _parse_yaml(text, f"override {dotted}")
    if dotted in _OTHER_LENGTH and section[last] is not None:
        section.pop(_OTHER_LENGTH[dotted], None)


def _is_shorthand(value: Any, field: Field[Any] | None) -> bool:
    return isinstance(value, str) and field is not None and DataSource in sections(field)


def _resolve_paths(raw: dict[str, Any], base: Path, prefix: str = "") -> None:
    for name, value in raw.items():
        field = _FIELDS.get(f"{prefix}{name}")
        if field is not None and isinstance(value, dict):
            _resolve_paths(value, base, f"{prefix}{name}.")
        elif field is not None and isinstance(value, str | os.PathLike):
            raw[name] = text = os.fspath(value)
            if field.metadata["path"] or _is_shorthand(text, field):
                file, colon, function = text.rpartition(":") if name == "function" else (text, "", "")
                candidate = base / os.path.expanduser(file)  # noqa: PTH111 (Path.expanduser raises on "~text")
                is_module = name == "function" and not file.endswith(".py")
                if file and not is_module and os.path.exists(candidate):  # noqa: PTH110 (Path.exists raises on a long inline template)
                    raw[name] = f"{candidate.absolute()}{colon}{function}"


def _tidy(raw: dict[str, Any], section: Any, prefix: str) -> list[str]:
    """Expand shorthands in place, and list the faults that pydantic would let through or explain badly."""
    known = {field.name: field for field in fields(section)}
    problems = []
    for name, value in list(raw.items()):
        field, dotted = known.get(name), f"{prefix}{name}"
        if field is None:
            problems.append(f"unknown key {dotted}{_suggestion(str(name), prefix, list(known))}")
        elif isinstance(value, bool) and bool not in alternatives(field):
            problems.append(f"{dotted} is not a true or false setting")
        elif sections(field) and takes_list(field) and isinstance(value, list | tuple):
            for item in (item for item in value if isinstance(item, dict)):
                problems += _tidy_section(item, sections(field), dotted)
        elif sections(field):
            if _is_shorthand(value, field):
                raw[name] = value = {"name": value}
            elif value is None and type(None) not in alternatives(field):
                raw[name] = value = {}
            if isinstance(value, dict):
                problems += _tidy_section(value, sections(field), dotted)
            elif value is not None:
                problems.append(f"{dotted} must be a mapping of keys, not {value!r}")
    return problems


def _tidy_section(raw: dict[str, Any], variants: list[Any], dotted: str) -> list[str]:
    if len(variants) == 1:
        return _tidy(raw, variants[0], f"{dotted}.")
    tag = raw.setdefault("type", variants[0].type)
    for variant in variants:
        if tag in tags(variant):
            return _tidy(raw, variant, f"{dotted}.")
    return [f"{dotted}.type must be {' or '.join(x for variant in variants for x in tags(variant))}, not {tag!r}"]


def _suggestion(name: str, prefix: str, siblings: list[str]) -> str:
    if prefix + name in _FIELDS:
        return f": it belongs to another {prefix}type"
    nearest = [prefix + match for match in difflib.get_close_matches(name, siblings, n=1)]
    elsewhere = [dotted for dotted in _FIELDS if dotted.rpartition(".")[2] == name]
    matches = elsewhere or nearest or difflib.get_close_matches(prefix + name, _FIELDS, n=1, cutoff=0.7)
    return f": did you mean {' or '.join(matches)}?" if matches else f": expected one of {', '.join(siblings)}"


def _describe(detail: Any) -> str:
    dotted = ""
    for part in detail["loc"]:  # Leaves out pydantic's names for the members of a union.
        longer = f"{dotted}.{part}".lstrip(".")
        dotted = longer if longer in _FIELDS else dotted
    if detail["type"] == "missing" and not isinstance(detail["loc"][-1], int):
        return f"{dotted} is required"
    return f"{dotted}: {detail['msg'].replace('Input should', 'should')}, got {detail['input']!r}"
