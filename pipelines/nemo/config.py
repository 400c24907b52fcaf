"""The reader of NeMo RL files, with their inheritance, overrides and interpolation."""

import operator
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pawl.components.core.text import read_text
from pawl.components.errors import InputError, brief
from pawl.components.recipe.yaml_text import MAX_CHARACTERS, parse_yaml

_RESOLVERS: dict[str, Any] = {"mul": operator.mul, "add": operator.add, "div": operator.truediv, "max": max}
_FLOAT = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+")  # OmegaConf reads this as a number, but PyYAML as text.
_ABSENT = object()


class Config:
    """A NeMo RL config that records which keys have been read.

    A value is interpolated only when it is asked for, so a token in a key that nothing reads is never exposed.
    """

    def __init__(self, path: Path, overrides: Sequence[str]) -> None:
        self.path, self.read, self.last_read = path, set[str](), ""
        for name, function in _RESOLVERS.items():
            OmegaConf.register_new_resolver(name, function, replace=True)
        self._raw = _inherited(path, ())
        for override in overrides:
            _override(self._raw, _with_usual_names(override))
        self._raw = _mapped_texts(self._raw, _with_hub_default)
        try:
            self._tree = OmegaConf.create(self._raw)
        except OmegaConfBaseException as error:
            raise InputError(f"{path}: {error.full_key}: {_first_line(error)}") from None

    def peek(self, key: str, default: Any = None) -> Any:
        """Return a key's value without marking it as read. `default` replaces an absent key, but not a null."""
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
        """Return a key's value as `peek` does, and mark the key and everything within it as read."""
        self.read.add(key)
        return self.peek(key, default)

    def take_keeping_variables(self, key: str) -> Any:
        """Take a key for NeMo Gym, which fills in `${oc.env:...}` itself. A credential so stays out of the recipe."""
        self.read.add(key)
        raw = _at(self._raw, key)
        if isinstance(raw, dict):
            return {
                name: self.take_keeping_variables(f"{key}.{name}") if "." not in str(name) else x
                for name, x in raw.items()
            }
        if isinstance(raw, list):
            return [self.take_keeping_variables(f"{key}.{index}") for index in range(len(raw))]
        has_only_variables = isinstance(raw, str) and raw.count("${") == raw.count("${oc.env:")
        return raw if has_only_variables else self.peek(key)

    def is_one_of(self, key: str, values: Sequence[Any]) -> bool:
        """Return whether a key has one of the values. The key is unused, so a broken interpolation is no error."""
        try:
            return self.peek(key) in values
        except InputError:
            return False

    def has(self, key: str) -> bool:
        """Return whether a key is present and not null, without interpolating it."""
        return _at(self._raw, key) not in (_ABSENT, None)

    def items(self, key: str) -> list[str]:
        """Return the keys of a list's items. A single section counts as a list of one."""
        value = _at(self._raw, key)
        if isinstance(value, list):
            return [f"{key}.{index}" for index in range(len(value))]
        return [key] if self.has(key) else []

    def leaves(self) -> Iterator[str]:
        """Yield every key that holds a value. The sections in a list are numbered."""

        def walk(value: Any, key: str) -> Iterator[str]:
            if isinstance(value, dict):
                yield from (leaf for name, item in value.items() for leaf in walk(item, f"{key}.{name}".lstrip(".")))
            elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
                yield from walk(dict(enumerate(value)), key)
            else:
                yield key

        return walk(self._raw, "")

    def was_read(self, key: str) -> bool:
        return not self.read.isdisjoint(enclosing(key))

    def file(self, key: str, name: str) -> Path:
        """Find a file in the current folder or above the recipe, since NeMo RL runs from its repository's root."""
        for folder in (Path.cwd(), *self.path.absolute().parents):
            if (folder / name).is_file():
                return folder / name
        raise InputError(f"{self.path}: {key}: there is no file {name} here or above the recipe")


def enclosing(key: str) -> list[str]:
    """Return a dotted key, followed by the sections that hold it, from the nearest outwards."""
    return [key.rsplit(".", depth)[0] for depth in range(key.count(".") + 1)]


def _inherited(path: Path, children: tuple[Path, ...]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path}: defaults: it inherits from itself")
    content = _mapped_texts(parse_yaml(_with_usual_names(read_text(path, MAX_CHARACTERS)), str(path)), _as_float)
    if not isinstance(content, dict):
        raise InputError(f"{path}: a recipe is a mapping of sections")
    if isinstance(section := content.get("checkpointing"), dict) and isinstance(section.get("save"), dict):
        section |= section.pop("save")
    parents, merged = content.pop("defaults", None) or [], dict[str, Any]()
    for parent in parents if isinstance(parents, list) else [parents]:
        if not isinstance(parent, str) or not (path.parent / parent).is_file():
            raise InputError(f"{path}: defaults: {parent} is not a file")
        merged = _merged(merged, _inherited(path.parent / parent, (*children, path.resolve())))
    for name, section in content.items():
        if isinstance(section, dict) and section.pop("_override_", False):
            merged.pop(name, None)
    return _merged(merged, content)


def _merged(base: Any, update: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(update, dict)):
        return update
    return base | {name: _merged(base.get(name), value) for name, value in update.items()}


def _with_usual_names(text: str) -> str:
    """Give the keys that later versions of NeMo RL have renamed the names that the tables know."""
    return text.replace("automodel_cfg", "dtensor_cfg").replace("checkpointing.save.", "checkpointing.")


def _mapped_texts(value: Any, function: Callable[[str], Any]) -> Any:
    if isinstance(value, dict):
        return {name: _mapped_texts(item, function) for name, item in value.items()}
    if isinstance(value, list):
        return [_mapped_texts(item, function) for item in value]
    return function(value) if isinstance(value, str) else value


def _as_float(text: str) -> str | float:
    return float(text) if _FLOAT.fullmatch(text) else text


def _with_hub_default(text: str) -> str:
    """Let `HF_HOME` stand for the folder that Hugging Face's libraries use when it is unset."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface").expanduser()
    return text if "HF_HOME" in os.environ else text.replace("${oc.env:HF_HOME}", str(default))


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
        raise InputError(f"override {key}: {name} is not an index into a list of {len(section)}")
    return int(name)


def _first_line(error: BaseException) -> str:
    return (str(error).strip() or brief(error)).splitlines()[0]
