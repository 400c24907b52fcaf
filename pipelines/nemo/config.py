"""A NeMo RL file with its inheritance, overrides and interpolation, and a record of which keys have been read."""

import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pawl.components.data.text import read_text
from pawl.components.errors import InputError, brief
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml

_RESOLVERS: dict[str, Any] = {"mul": operator.mul, "add": operator.add, "div": operator.truediv, "max": max}
_FLOAT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")  # A number to OmegaConf, and text to PyYAML.
_ABSENT = object()


class Config:
    """A value is resolved only when it is asked for, so a token in a key that nothing reads goes nowhere."""

    def __init__(self, path: Path, overrides: Sequence[str]) -> None:
        self.path, self.read, self.last_read = path, set[str](), ""
        for name, function in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, function, replace=True)
        self._raw = _inherited(path, ())
        for override in overrides:
            _override(self._raw, override)
        try:
            self._tree = OmegaConf.create(self._raw)
        except OmegaConfBaseException as error:
            raise InputError(f"{path}: {error.full_key}: {_first_line(error)}") from None

    def peek(self, key: str, default: Any = None) -> Any:
        """`default` stands for an absent key, and not for null."""
        self.last_read = key
        try:
            value = OmegaConf.select(self._tree, key, default=_ABSENT, throw_on_missing=True)
            if OmegaConf.is_config(value):
                return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
        except (OmegaConfBaseException, RecursionError) as error:
            if _at(self._raw, key) is _ABSENT and not isinstance(_at(self._raw, key.rpartition(".")[0]), str):
                return default  # Its section is null.
            raise InputError(f"{self.path}: {key}: {_first_line(error)}") from None
        return default if value is _ABSENT else value

    def take(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.peek(key, default)

    def has(self, key: str) -> bool:
        """Whether it is there and is not null. Nothing is resolved."""
        return _at(self._raw, key) not in (_ABSENT, None)

    def items(self, key: str) -> list[str]:
        """The keys of a list's items, or that of a lone section."""
        value = _at(self._raw, key)
        return [f"{key}.{index}" for index in range(len(value))] if isinstance(value, list) else [key] * self.has(key)

    def leaves(self) -> Iterator[str]:
        """Every key that holds a value. A list of sections counts as one with numbered keys."""

        def walk(value: Any, key: str) -> Iterator[str]:
            if isinstance(value, dict):
                yield from (leaf for name, item in value.items() for leaf in walk(item, f"{key}.{name}".lstrip(".")))
            elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
                yield from walk(dict(enumerate(value)), key)
            else:
                yield key

        return walk(self._raw, "")

    def was_read(self, key: str) -> bool:
        names = key.split(".")
        return any(".".join(names[:depth]) in self.read for depth in range(1, len(names) + 1))

    def file(self, key: str, name: str) -> Path:
        """NeMo RL runs from the root of its repository, which is one of the folders above the recipe."""
        for folder in (Path.cwd(), *self.path.absolute().parents):
            if (folder / name).is_file():
                return folder / name
        raise InputError(f"{self.path}: {key}: there is no file {name} here or above the recipe")


def _inherited(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path}: defaults: it inherits from itself")
    own = _with_floats(parse_yaml(read_text(path, MAX_CHARACTERS), str(path)))
    if not isinstance(own, dict):
        raise InputError(f"{path}: a recipe is a mapping of sections")
    parents, merged = own.pop("defaults", None) or [], dict[str, Any]()
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str) or not (path.parent / parent).is_file():
            raise InputError(f"{path}: defaults: {parent} is not a file")
        merged = _merged(merged, _inherited(path.parent / parent, (*children, path.resolve())))
    for name, section in own.items():
        if isinstance(section, dict) and section.pop("_override_", False):
            merged.pop(name, None)
    return _merged(merged, own)


def _merged(base: Any, own: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(own, dict)):
        return own
    return base | {name: _merged(base.get(name), value) for name, value in own.items()}


def _with_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _with_floats(item) for name, item in value.items()}
    if isinstance(value, list):
        return [*map(_with_floats, value)]
    return float(value) if isinstance(value, str) and _FLOAT.fullmatch(value) else value


def _at(value: Any, key: str) -> Any:
    for name in filter(None, key.split(".")):
        value = dict(enumerate(value)) if isinstance(value, list) else value
        value = value.get(int(name) if name.isdecimal() else name, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _override(raw: dict[str, Any], text: str) -> None:
    try:
        override = OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise InputError(f"{text!r} is not an override in Hydra's form ({_first_line(error)})") from None
    key = override.key_or_group
    if override.is_sweep_override():
        raise InputError(f"override {key}: put quotes around a value with commas")
    exists = _at(raw, key) is not _ABSENT
    if not exists and not (override.is_add() or override.is_force_add()):
        raise InputError(f"override {key}: the recipe has no such key. Write +{key}=... to add it.")
    if override.is_add() and _at(raw, key) not in (_ABSENT, None) and not isinstance(override.value(), dict):
        raise InputError(f"override +{key}: the recipe has that key already. Leave out the +.")
    *parents, last = key.split(".")
    section: Any = raw
    for name in parents:
        slot = _slot(section, name, key)
        if not isinstance(_at(section, name), dict | list):
            section[slot] = {}
        section = section[slot]
    if override.is_delete():
        del section[_slot(section, last, key)]
    else:
        section[_slot(section, last, key)] = _merged(_at(section, last), override.value())


def _slot(section: Any, name: str, key: str) -> Any:
    if not isinstance(section, list):
        return name
    if not name.isdecimal() or int(name) >= len(section):
        raise InputError(f"override {key}: {name} is not a place in a list of {len(section)}")
    return int(name)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or brief(error)).splitlines()[0]
