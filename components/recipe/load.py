"""Loading a recipe: from a YAML file or a mapping, plus `key=value` overrides, to a checked `Recipe`."""

import copy
import glob
import os
import typing
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, Field, fields, replace
from functools import cache
from pathlib import Path
from typing import Any

import pydantic

from pawl.components.config.data import DataSource
from pawl.components.config.schema import Recipe
from pawl.components.config.section import IF_ABSENT, is_json
from pawl.components.config.teachers import TeacherSettings
from pawl.components.core.paths import is_pattern, matching_paths
from pawl.components.core.text import read_text
from pawl.components.data.given_rows import look_beside
from pawl.components.errors import InputError
from pawl.components.recipe.environment_types import switch_environment, with_type
from pawl.components.recipe.keys import CHOICES, alternatives, field_at, section_for, sections, tags, takes_list
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.recipe.presets import apply_preset
from pawl.components.recipe.python_values import CODE_KEYS, as_plain
from pawl.components.recipe.reward_lists import prepare_override, spell_out_rewards
from pawl.components.recipe.rules import conflicts
from pawl.components.recipe.suggestions import Problem, UnknownKey, explained
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml

DEFAULT_STEPS = 100
_NOT_LITERAL = ("null", "", "'null'", "''")  # A key that takes text reads only these as YAML.
_OTHER_LENGTH = {"train.steps": "epochs", "train.epochs": "steps"}


class RecipeError(InputError):
    """A recipe has bad keys or conflicting settings. `problems` lists them, without the recipe's name."""

    def __init__(self, name: str, problems: Sequence[str]) -> None:
        super().__init__("\n".join(f"{name}: {problem}" for problem in problems))
        self.name, self.problems = name, list(problems)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.name, self.problems)


def load_recipe(source: Path | Mapping[str, Any], overrides: Sequence[Override] = ()) -> Recipe:
    """Load and check a recipe, or raise `RecipeError`.

    A path in a file is looked for beside that file first. A path in a mapping or an override is looked for in the
    current folder.
    """
    name = str(source) if isinstance(source, Path) else "recipe"
    raw = parse_yaml(read_text(source, MAX_CHARACTERS), name) if isinstance(source, Path) else dict(source)
    if not isinstance(raw, dict):
        raise InputError(f"{name}: a recipe is a mapping of sections, such as model and data")
    if isinstance(source, Path):
        look_beside(source)
    raw = with_paths(as_plain(raw), source.parent if isinstance(source, Path) else Path.cwd())
    apply_overrides(raw, override_texts(overrides))
    recipe = typed_recipe(raw, name)
    if problems := list(conflicts(_without_former_defaults(recipe))):
        raise RecipeError(name, problems)
    if not recipe.train.steps and not recipe.train.epochs:
        recipe = replace(recipe, train=replace(recipe.train, steps=DEFAULT_STEPS))
    return recipe


def _without_former_defaults(recipe: Recipe) -> Recipe:
    """Reset `on_error: exclude`, once the default, so that an old stored recipe is not refused for setting it."""
    if recipe.environment.on_error != "exclude" or recipe.environment.type != "math":
        return recipe
    return replace(recipe, environment=replace(recipe.environment, on_error="lowest"))


def typed_recipe(raw: dict[str, Any], name: str) -> Recipe:
    """Build a recipe, checking each key but not whether the keys work together."""
    completed = with_paths(copy.deepcopy(raw), Path.cwd())
    completed["environment"] = with_type(completed.get("environment"))
    apply_preset(completed)
    problems: list[Problem] = []
    recipe = _build(completed, Recipe, "", problems)
    if problems:
        raise RecipeError(name, explained(problems, raw))
    return recipe


def apply_overrides(raw: dict[str, Any], overrides: Sequence[str]) -> None:
    """Apply `key=value` overrides to a raw recipe, in place."""
    switch_environment(raw, overrides)
    for override in overrides:
        apply_override(raw, override)


def apply_override(raw: dict[str, Any], override: str) -> None:
    """Apply one `key=value` override to a raw recipe, in place."""
    dotted, equals, text = override.partition("=")
    if not equals or not all(dotted.split(".")):
        raise InputError(f"{override!r} is not an override: write key=value, as in train.steps=20")
    dotted = prepare_override(raw, dotted)
    names = dotted.split(".")
    section: Any = raw
    for depth in range(1, len(names)):
        slot = _slot(section, names[:depth])
        value = section[slot] if isinstance(section, list) else section.get(slot)
        if _is_shorthand(value, field_at(".".join(names[:depth]))):
            section[slot] = {"name": value}
        elif isinstance(value, list | tuple):
            section[slot] = list(value)
        elif not isinstance(value, dict):
            section[slot] = {}
        section = section[slot]
    field = field_at(dotted)
    is_name = _is_shorthand(text, field) and not text.startswith(("{", "[", "'", '"'))  # *.jsonl is not YAML.
    is_text = field is not None and (is_name or str in alternatives(field)) and text not in _NOT_LITERAL
    section[_slot(section, names)] = value = text if is_text else parse_yaml(text, f"override {dotted}")
    if dotted in _OTHER_LENGTH and value is not None:
        section.pop(_OTHER_LENGTH[dotted], None)


def _slot(section: Any, names: list[str]) -> Any:
    """Return the last of `names` as a mapping's key or, if the section is a list, as a checked index."""
    if not isinstance(section, list):
        return names[-1]
    if not names[-1].isdecimal() or int(names[-1]) >= len(section):
        listed = ".".join(names[:-1])
        raise InputError(f"{'.'.join(names)}: {listed} is a list of {len(section)}; its first item is {listed}.0")
    return int(names[-1])


def _is_shorthand(value: Any, field: Field[Any] | None) -> bool:
    """Return whether the value is plain text that stands for `{name: TEXT}`, as a dataset or a teacher may be."""
    return (
        isinstance(value, str) and field is not None and not {DataSource, TeacherSettings}.isdisjoint(sections(field))
    )


def with_paths(value: Any, base: Path, dotted: str = "") -> Any:
    """Return a copy of a raw value in which each path that exists relative to `base` is absolute."""
    field = field_at(dotted)
    if not dotted:
        spell_out_rewards(value)
    if isinstance(value, Mapping) and (field is not None or not dotted):
        return {name: with_paths(item, base, f"{dotted}.{name}".lstrip(".")) for name, item in value.items()}
    if field is not None and isinstance(value, list | tuple) and (sections(field) or field.metadata["path"]):
        return [with_paths(item, base, dotted) for item in value]
    if field is None or not isinstance(value, str | os.PathLike):
        return value
    text = os.fspath(value)
    if not field.metadata["path"] and not _is_shorthand(text, field):
        return text
    file, colon, function = text.rpartition(":") if field.name in CODE_KEYS else (text, "", "")
    candidate = base.absolute() / os.path.expanduser(file)  # noqa: PTH111 (Path.expanduser raises on "~text")
    is_module = field.name in CODE_KEYS and not file.endswith(".py")
    if file and not is_module and os.path.exists(candidate):  # noqa: PTH110 (Path.exists raises on a long inline template)
        return f"{candidate}{colon}{function}"
    if _is_shorthand(text, field_at(dotted.removesuffix(".name"))) and is_pattern(text):
        pattern = str(Path(glob.escape(str(base.absolute())), os.path.expanduser(text)))  # noqa: PTH111
        return pattern if matching_paths(pattern) else text
    return text


def _build(raw: dict[str, Any], section: Any, prefix: str, problems: list[Problem]) -> Any:
    """Build a section from its raw mapping, inner sections first. On failure, add to `problems` and return None.

    Free-form mappings must be JSON, except a dataset's options, which may be arguments of the user's transform.
    """
    known, values = {field.name: field for field in fields(section)}, dict[str, Any]()
    for name, value in raw.items():
        field, dotted = known.get(name), f"{prefix}{name}"
        if field is None:
            problems.append(UnknownKey(prefix, str(name), value, list(known)))
        elif value is None and type(None) in alternatives(field):
            values[name] = None
        elif isinstance(value, bool) and bool not in alternatives(field):  # Pydantic would read it as 0 or 1.
            problems.append(f"{dotted} is not a true or false setting")
        elif dotted in CHOICES and value not in tuple(CHOICES[dotted]):
            problems.append(f"{dotted} must be {' or '.join(CHOICES[dotted])}, not {value!r}")
        elif field.type == dict[str, Any] and section is not DataSource and not is_json(value):
            problems.append(f"{dotted} may hold only JSON values: put quotes around a date")
        elif sections(field) and takes_list(field) and isinstance(value, list | tuple):
            values[name] = tuple(_build_field(item, field, f"{dotted}.{n}", problems) for n, item in enumerate(value))
        elif sections(field) and typing.get_origin(field.type) is tuple:
            problems.append(f"{dotted} must be a list, not {value!r}")
        elif sections(field):
            values[name] = _build_field({} if value is None else value, field, dotted, problems)
        else:
            values[name] = _checked(value, field, dotted, problems)
    for name, field in known.items():
        if name not in raw and field.default is field.default_factory is MISSING:
            problems.append(f"{prefix}{name} is required")
    return None if problems else section(**values)


def _build_field(value: Any, field: Field[Any], dotted: str, problems: list[Problem]) -> Any:
    """Build the section that one field, or one item of a list, holds."""
    if _is_shorthand(value, field):
        value = {"name": value}
    if field.name == "environment":
        value = with_type(value)
    if not isinstance(value, dict):
        problems.append(f"{dotted} must be a mapping of keys, not {value!r}")
    elif section := section_for(field, value):
        return _build(value, section, f"{dotted}.", problems)
    else:
        choices = " or ".join(tag for variant in sections(field) for tag in tags(variant))
        problems.append(f"{dotted}.type must be {choices}, not {value['type']!r}")
    return None


def _checked(value: Any, field: Field[Any], dotted: str, problems: list[Problem]) -> Any:
    """Convert a plain value to its key's type, and check its bounds."""
    try:
        return _validator(field).validate_python(value)
    except pydantic.ValidationError as error:
        problems += (
            f"{dotted}: {x['msg'].replace('Input should', 'should')}, got {x['input']!r}" for x in error.errors()
        )


@cache
def _validator(field: Field[Any]) -> pydantic.TypeAdapter[Any]:
    bounds = {name: x for name, x in field.metadata.items() if name not in ("resume", "path", IF_ABSENT)}
    annotation: Any = typing.Annotated[field.type, pydantic.Field(**bounds)]
    return pydantic.TypeAdapter(annotation, config=pydantic.ConfigDict(allow_inf_nan=False))
