"""From a YAML file or a mapping, plus `key=value` overrides, to a checked recipe."""

import copy
import difflib
import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any

import pydantic

from pawl.components.data.paths import is_pattern, matching_paths
from pawl.components.data.text import read_text
from pawl.components.errors import InputError
from pawl.components.recipe.data import DataSource
from pawl.components.recipe.keys import alternatives, sections, tags, takes_list, walk
from pawl.components.recipe.presets import apply_preset
from pawl.components.recipe.rules import conflicts
from pawl.components.recipe.schema import Recipe
from pawl.components.recipe.teachers import TeacherSettings
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml

DEFAULT_STEPS = 100
_FIELDS = dict(walk())
_PER_ITEM = ("data.train.", "data.validation.", "algorithm.teachers.")  # Most of these keys repeat more usual ones.
_REFERENCES = ("function", "episode", "tools", "transform")  # Keys whose values look like file.py:name.
_OTHER_LENGTH = {"train.steps": "epochs", "train.epochs": "steps"}


def load_recipe(source: Path | Mapping[str, Any], overrides: Sequence[str] = ()) -> Recipe:
    """Paths in a file are looked for beside it first; those in a mapping or an override, in the current folder."""
    name = str(source) if isinstance(source, Path) else "recipe"
    raw = parse_yaml(read_text(source, MAX_CHARACTERS), name) if isinstance(source, Path) else dict(source)
    if not isinstance(raw, dict):
        raise InputError(f"{name}: a recipe is a mapping of sections, such as model and data")
    raw = _with_paths(copy.deepcopy(raw), source.parent if isinstance(source, Path) else Path.cwd())
    for override in overrides:
        apply_override(raw, override)
    recipe = typed_recipe(raw, name)
    _refuse(name, list(conflicts(recipe)))
    if not recipe.train.steps and not recipe.train.epochs:
        recipe = replace(recipe, train=replace(recipe.train, steps=DEFAULT_STEPS))
    return recipe


def typed_recipe(raw: dict[str, Any], name: str) -> Recipe:
    """Each key is checked, but not how they go together."""
    raw = _with_paths(copy.deepcopy(raw), Path.cwd())
    apply_preset(raw)
    _refuse(name, _tidy(raw, Recipe, ""))
    try:
        return pydantic.TypeAdapter(Recipe).validate_python(raw)
    except pydantic.ValidationError as error:
        _refuse(name, [_describe(detail) for detail in error.errors() if not _is_other_form(detail)])
        raise


def _refuse(name: str, problems: Sequence[str]) -> None:
    if problems:
        raise InputError("\n".join(f"{name}: {problem}" for problem in problems)) from None


def apply_override(raw: dict[str, Any], override: str) -> None:
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise InputError(f"{override!r} is not an override: write key=value, as in train.steps=20")
    names = dotted.split(".")
    section: Any = raw
    for depth in range(1, len(names)):
        slot = _slot(section, names[:depth])
        value = section[slot] if isinstance(section, list) else section.get(slot)
        if _is_shorthand(value, _field_at(names[:depth])):
            section[slot] = {"name": value}
        elif isinstance(value, list | tuple):
            section[slot] = list(value)
        elif not isinstance(value, dict):
            section[slot] = {}
        section = section[slot]
    field = _field_at(names)
    is_name = _is_shorthand(text, field) and not text.startswith(("{", "[", "'", '"'))  # *.jsonl is not YAML.
    is_text = field is not None and (is_name or str in alternatives(field)) and text not in ("null", "")
    section[_slot(section, names)] = value = text if is_text else parse_yaml(text, f"override {dotted}")
    if dotted in _OTHER_LENGTH and value is not None:
        section.pop(_OTHER_LENGTH[dotted], None)


def _slot(section: Any, names: list[str]) -> Any:
    """The last of the names, as a key of a mapping or a position in a list."""
    if not isinstance(section, list):
        return names[-1]
    if not names[-1].isdecimal() or int(names[-1]) >= len(section):
        listed = ".".join(names[:-1])
        raise InputError(f"{'.'.join(names)}: {listed} is a list of {len(section)}; its first item is {listed}.0")
    return int(names[-1])


def _field_at(names: Iterable[str]) -> Field[Any] | None:
    """The items of a list have the field of the list."""
    return _FIELDS.get(".".join(name for name in names if not name.isdecimal()))


def _is_shorthand(value: Any, field: Field[Any] | None) -> bool:
    return (
        isinstance(value, str) and field is not None and not {DataSource, TeacherSettings}.isdisjoint(sections(field))
    )


def _with_paths(value: Any, base: Path, dotted: str = "") -> Any:
    """A copy in which each path that is found from `base` is absolute."""
    field = _FIELDS.get(dotted)
    if isinstance(value, Mapping) and (field is not None or not dotted):
        return {name: _with_paths(item, base, f"{dotted}.{name}".lstrip(".")) for name, item in value.items()}
    if field is not None and isinstance(value, list | tuple) and (sections(field) or field.metadata["path"]):
        return [_with_paths(item, base, dotted) for item in value]
    if field is None or not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if not field.metadata["path"] and not _is_shorthand(text, field):
        return text
    file, colon, function = text.rpartition(":") if field.name in _REFERENCES else (text, "", "")
    candidate = base.absolute() / os.path.expanduser(file)  # noqa: PTH111 (Path.expanduser raises on "~text")
    is_module = field.name in _REFERENCES and not file.endswith(".py")
    if file and not is_module and os.path.exists(candidate):  # noqa: PTH110 (Path.exists raises on a long inline template)
        return f"{candidate}{colon}{function}"
    if _is_shorthand(text, _FIELDS.get(dotted.removesuffix(".name"))) and is_pattern(text):
        pattern = str(Path(glob.escape(str(base.absolute())), os.path.expanduser(text)))  # noqa: PTH111
        return pattern if matching_paths(pattern) else text
    return text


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
            raw[name] = items = [{"name": item} if _is_shorthand(item, field) else item for item in value]
            for index, item in enumerate(items):
                if isinstance(item, dict):
                    problems += _tidy_section(item, sections(field), f"{dotted}.{index}")
                else:
                    problems.append(f"{dotted}.{index} must be a mapping of keys, not {item!r}")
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
    if _field_at([*prefix.split(".")[:-1], name]) and not name.isdecimal():
        return f": it belongs to another {prefix}type"
    nearest = [prefix + match for match in difflib.get_close_matches(name, siblings, n=1)]
    elsewhere = [dotted for dotted in _FIELDS if dotted.rpartition(".")[2] == name]
    elsewhere = [dotted for dotted in elsewhere if dotted.startswith(prefix)] or elsewhere
    elsewhere = [dotted for dotted in elsewhere if not dotted.startswith(_PER_ITEM)] or elsewhere
    matches = elsewhere or nearest or difflib.get_close_matches(prefix + name, _FIELDS, n=1, cutoff=0.7)
    return f": did you mean {' or '.join(matches)}?" if matches else f": expected one of {', '.join(siblings)}"


def _is_other_form(detail: Any) -> bool:
    """Where one section or a list of them may stand, pydantic also complains that the one is not the other."""
    field = _field_at(_key_of(detail).split("."))
    given = {"tuple_type": dict, "dataclass_type": list}.get(detail["type"], ())
    return isinstance(detail["input"], given) and field is not None and takes_list(field) and bool(sections(field))


def _key_of(detail: Any) -> str:
    names: list[str] = []
    for part in detail["loc"]:  # Leaves out pydantic's names for the members of a union.
        field = _field_at([*names, str(part)])
        if field is not None and (isinstance(part, str) or sections(field)):
            names.append(str(part))
    return ".".join(names)


def _describe(detail: Any) -> str:
    dotted = _key_of(detail)
    if detail["type"] == "missing" and not isinstance(detail["loc"][-1], int):
        return f"{dotted} is required"
    return f"{dotted}: {detail['msg'].replace('Input should', 'should')}, got {detail['input']!r}"
