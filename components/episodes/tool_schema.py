"""A function's description for the model, and the model's arguments as that function takes them.

transformers has `get_json_schema`, but it imports torch, which an episode's process must not.
"""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from pawl.components.errors import InputError, brief

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises|Yields):[ \t]*$", re.MULTILINE)
_SUPPORTED = "str, int, float, bool, Any, Literal, an Enum, or a list, dict or union of those"


@dataclass(frozen=True)
class _Type:
    schema: dict[str, Any]
    convert: Callable[[Any], Any]  # From JSON. Raises `ValueError` on a value of another type.


class Tool:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        named = getattr(function, "func", function)  # Looks through `functools.partial`.
        self.name: str = getattr(function, "__name__", None) or getattr(named, "__name__", "")
        try:
            if not inspect.isroutine(named) or not self.name.isidentifier():
                raise ValueError("a tool must be a function or a method with a name")
            self._types, self._required = _parameters(function, named)
        except ValueError as error:
            raise InputError(f"the tool {self.name or repr(function)}: {error}") from None
        description, notes = _read_docstring(inspect.getdoc(named) or "")
        properties = {
            name: own.schema | ({"description": notes[name]} if name in notes else {})
            for name, own in self._types.items()
        }
        parameters = {"type": "object", "properties": properties, "required": self._required}
        described = {"name": self.name, "description": description, "parameters": parameters}
        self.schema: dict[str, Any] = {"type": "function", "function": described}

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Faults are `ValueError`s, worded for the model."""
        if unknown := [name for name in given if name not in self._types]:
            known = ", ".join(self._types) or "none"
            raise ValueError(f"{self.name} has no argument {unknown[0]!r:.60}. Its arguments are: {known}")
        if missing := [name for name in self._required if name not in given]:
            raise ValueError(f"{self.name} needs the argument {', '.join(map(repr, missing))}")
        converted = {}
        for name, value in given.items():
            try:
                converted[name] = self._types[name].convert(value)
            except (ValueError, OverflowError):
                wanted = json.dumps(self._types[name].schema)
                raise ValueError(f"{name!r} of {self.name} must match {wanted}, but is {value!r:.60}") from None
        return converted


def _parameters(function: Callable[..., Any], named: Callable[..., Any]) -> tuple[dict[str, _Type], list[str]]:
    try:
        signature, hints = inspect.signature(function), get_type_hints(named, include_extras=True)
    except Exception as error:  # A hint written as text is evaluated, and may raise anything.
        raise ValueError(f"its signature cannot be read ({brief(error)})") from None
    if inspect.isgeneratorfunction(named) or inspect.isasyncgenfunction(named):
        raise ValueError("it must return its result, not yield it")
    types, required = {}, []
    for name, parameter in signature.parameters.items():
        if name in getattr(function, "keywords", ()):  # What a partial has fixed is not the model's to change.
            continue
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise ValueError(f"the model gives each argument by name, which {name} does not allow")
        if name not in hints:
            raise ValueError(f"{name} needs a type hint: {_SUPPORTED}")
        try:
            types[name] = _type_of(hints[name])
        except TypeError:
            raise ValueError(f"the type of {name}, {hints[name]}, is not {_SUPPORTED}") from None
        if parameter.default is parameter.empty:
            required.append(name)
    return types, required


def _type_of(hint: Any) -> _Type:
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return _Type({}, lambda value: value)
    if origin is Annotated:
        inner = _type_of(parts[0])
        note = " ".join(part for part in parts[1:] if isinstance(part, str))
        return _Type(inner.schema | ({"description": note} if note else {}), inner.convert)
    if origin in _SCALARS:
        return _Type({"type": _SCALARS[origin]}, lambda value: _scalar(value, origin))
    if origin is Literal:
        return _choice([(part, part) for part in parts])
    if isinstance(origin, type) and issubclass(origin, Enum):
        return _choice([(member.value, member) for member in origin])
    if origin in (Union, UnionType):
        return _either([_type_of(part) for part in parts])
    if origin in (list, Sequence):
        item = _type_of(parts[0] if parts else Any)
        schema = {"type": "array"} | ({"items": item.schema} if item.schema else {})
        return _Type(schema, lambda value: [item.convert(x) for x in _exactly(value, list)])
    if origin in (dict, Mapping) and parts[:1] in ((), (str,)):
        item = _type_of(parts[1] if parts else Any)
        schema = {"type": "object"} | ({"additionalProperties": item.schema} if item.schema else {})
        return _Type(schema, lambda value: {key: item.convert(x) for key, x in _exactly(value, dict).items()})
    raise TypeError(hint)


def _exactly(value: Any, wanted: type) -> Any:
    if type(value) is not wanted:
        raise ValueError(value)
    return value


def _scalar(value: Any, wanted: type) -> Any:
    """JSON has one kind of number, so 3 is a float and 3.0 is an integer."""
    if (wanted, type(value)) == (float, int) or ((wanted, type(value)) == (int, float) and value.is_integer()):
        return wanted(value)
    return _exactly(value, wanted)


def _choice(options: Sequence[tuple[Any, Any]]) -> _Type:
    """Each option is what the model writes and what the function gets."""
    if not options or any(type(written) not in _SCALARS for written, _ in options):
        raise TypeError(options)

    def convert(value: Any) -> Any:
        for written, meant in options:
            if written == value and isinstance(written, bool) == isinstance(value, bool):
                return meant
        raise ValueError(value)

    names = list(dict.fromkeys(_SCALARS[type(written)] for written, _ in options))
    return _Type({"type": names[0] if len(names) == 1 else names, "enum": [x for x, _ in options]}, convert)


def _either(options: Sequence[_Type]) -> _Type:
    def convert(value: Any) -> Any:
        converted = []
        for option in options:
            try:
                converted.append(option.convert(value))
            except (ValueError, OverflowError):
                continue
        if not converted:
            raise ValueError(value)
        return next((x for x in converted if type(x) is type(value)), converted[0])

    # As transformers writes unions, since that is what templates have been tried with.
    schemas = [option.schema for option in options if option.schema != {"type": "null"}]
    schema: dict[str, Any] = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    if len(schemas) > 1 and all(list(x) == ["type"] for x in schemas):
        schema = {"type": sorted({x["type"] for x in schemas})}
    return _Type(schema | ({"nullable": True} if len(schemas) < len(options) else {}), convert)


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """The description, and that of each argument under `Args:`."""
    description, *sections = _SECTION.split(text)
    notes = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Args", "Arguments", "Parameters"):
            for entry in re.split(r"\n(?=\S)", inspect.cleandoc(body)):
                if found := re.match(r"(\w+)(?: *\(.*?\))?:(.*)", entry, re.DOTALL):
                    notes[found[1]] = " ".join(found[2].split())
    return description.strip(), notes
