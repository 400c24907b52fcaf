"""Describes plain Python functions to the model as JSON schemas, and runs the model's calls of them.

The schema is prompt text, so Pawl writes it itself. transformers has `get_json_schema`, but it imports torch, which an
episode's process must not. Arguments are validated by pydantic's core, since `TypeAdapter` would slow every fork.
"""

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from pydantic_core import CoreSchema, SchemaValidator, ValidationError
from pydantic_core import core_schema as core

from pawl.components.episodes.turns import ToolCall
from pawl.components.errors import InputError, PawlError, RowError, brief

_SCALARS = {str: "string", int: "integer", float: "number", bool: "boolean", NoneType: "null"}
_STRICT: dict[type, CoreSchema] = {
    str: core.str_schema(strict=True),
    # JSON has one kind of number, so 3.0 is an integer and 3 is a float.
    int: core.no_info_before_validator_function(
        lambda x: int(x) if type(x) is float and x.is_integer() else x, core.int_schema(strict=True)
    ),
    float: core.float_schema(strict=True),
    bool: core.bool_schema(strict=True),
    NoneType: core.none_schema(),
}
_SECTION = re.compile(r"^(Args|Arguments|Parameters|Returns|Raises|Yields):[ \t]*$", re.MULTILINE)
_SUPPORTED = "str, int, float, bool, Any, Literal, an Enum, or a list, dict or union of those"
_converter = core.no_info_plain_validator_function


class _Type(NamedTuple):
    schema: dict[str, Any]
    validator: CoreSchema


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
            name: x.schema | ({"description": notes[name]} if name in notes else {}) for name, x in self._types.items()
        }
        parameters = {"type": "object", "properties": properties, "required": self._required}
        described = {"name": self.name, "description": description, "parameters": parameters}
        self.schema: dict[str, Any] = {"type": "function", "function": described}

    def arguments(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Convert a call's arguments to the function's types, or raise a `RowError` that is worded for the model."""
        if unknown := [name for name in given if name not in self._types]:
            known = ", ".join(self._types) or "none"
            raise RowError(f"{self.name} has no argument {unknown[0]!r:.60}. Its arguments are: {known}")
        if missing := [name for name in self._required if name not in given]:
            raise RowError(f"{self.name} needs the argument {', '.join(map(repr, missing))}")
        converted = {}
        for name, value in given.items():
            try:
                converted[name] = SchemaValidator(self._types[name].validator).validate_python(value)
            except ValidationError:
                wanted = json.dumps(self._types[name].schema)
                raise RowError(f"{name!r} of {self.name} must match {wanted}, but is {value!r:.60}") from None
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
    """Return the schema and the validator of a type hint. Raises `TypeError` if the hint is not supported."""
    origin, parts = get_origin(hint) or hint, get_args(hint)
    if hint is Any:
        return _Type({}, core.any_schema())
    if origin is Annotated:
        inner, note = _type_of(parts[0]), " ".join(part for part in parts[1:] if isinstance(part, str))
        return inner._replace(schema=inner.schema | ({"description": note} if note else {}))
    if origin in _SCALARS:
        return _Type({"type": _SCALARS[origin]}, _STRICT[origin])
    if origin is Literal:
        return _choice([(part, part) for part in parts])
    if isinstance(origin, type) and issubclass(origin, Enum):
        return _choice([(member.value, member) for member in origin])
    if origin in (Union, UnionType):
        return _union([_type_of(part) for part in parts])
    if origin in (list, Sequence):
        item = _type_of(parts[0] if parts else Any)
        schema = {"type": "array"} | ({"items": item.schema} if item.schema else {})
        return _Type(schema, core.list_schema(item.validator, strict=True))
    if origin in (dict, Mapping) and parts[:1] in ((), (str,)):
        item = _type_of(parts[1] if parts else Any)
        schema = {"type": "object"} | ({"additionalProperties": item.schema} if item.schema else {})
        return _Type(schema, core.dict_schema(values_schema=item.validator, strict=True))
    raise TypeError(hint)


def _choice(options: Sequence[tuple[Any, Any]]) -> _Type:
    """Return the type of a `Literal` or an `Enum`. Each option is what the model writes and what the function gets."""
    if not options or any(type(written) not in _SCALARS for written, _ in options):
        raise TypeError(options)

    def convert(value: Any) -> Any:  # pydantic's own choices would take True for 1.
        for written, meant in options:
            if written == value and isinstance(written, bool) == isinstance(value, bool):
                return meant
        raise ValueError(value)

    names = list(dict.fromkeys(_SCALARS[type(written)] for written, _ in options))
    schema = {"type": names[0] if len(names) == 1 else names, "enum": [written for written, _ in options]}
    return _Type(schema, _converter(convert))


def _union(options: Sequence[_Type]) -> _Type:
    def convert(value: Any) -> Any:
        """Prefer an option that keeps the value's type, so that `int | float` leaves both 3 and 3.0 as they are."""
        validators = (SchemaValidator(option.validator) for option in options)
        if not (fits := [x.validate_python(value) for x in validators if x.isinstance_python(value)]):
            raise ValueError(value)
        return next((x for x in fits if type(x) is type(value)), fits[0])

    # Unions are written as transformers writes them, since chat templates have been tested with that form.
    schemas = [option.schema for option in options if option.schema != {"type": "null"}]
    schema: dict[str, Any] = schemas[0] if len(schemas) == 1 else {"anyOf": schemas}
    if len(schemas) > 1 and all(list(x) == ["type"] for x in schemas):
        schema = {"type": sorted({x["type"] for x in schemas})}
    return _Type(schema | ({"nullable": True} if len(schemas) < len(options) else {}), _converter(convert))


def _read_docstring(text: str) -> tuple[str, dict[str, str]]:
    """Return the function's description, and the description of each argument under `Args:`.

    docstring-parser is not used: it fails on an entry without a colon or an indent, and changes the description.
    """
    description, *sections = _SECTION.split(text)
    notes = {}
    for title, body in zip(sections[::2], sections[1::2], strict=True):
        if title in ("Args", "Arguments", "Parameters"):
            for entry in re.split(r"\n(?=\S)", inspect.cleandoc(body)):
                if found := re.match(r"(\w+)(?: *\(.*?\))?:(.*)", entry, re.DOTALL):
                    notes[found[1]] = " ".join(found[2].split())
    return description.strip(), notes


@dataclass(frozen=True)
class ToolResult:
    text: str
    is_error: bool = False


class Toolbox:
    def __init__(self, functions: Sequence[Callable[..., Any]]) -> None:
        self._tools: dict[str, Tool] = {}
        for tool in map(Tool, functions):
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise InputError(f"two tools are called {tool.name}")
        self.schemas: list[dict[str, Any]] = [tool.schema for tool in self._tools.values()]

    async def run(self, calls: Sequence[ToolCall]) -> list[ToolResult]:
        """Run the calls concurrently and return their results. Only a `PawlError` is raised: it is not the model's."""
        tasks = [asyncio.ensure_future(self._run(call)) for call in calls]
        await asyncio.gather(*tasks, return_exceptions=True)  # So that an error leaves no other call running.
        return [task.result() for task in tasks]

    async def _run(self, call: ToolCall) -> ToolResult:
        if call.error:
            return _error(call.error)
        if call.name not in self._tools:
            return _error(f"there is no tool {call.name!r:.60}. The tools are: {', '.join(self._tools) or 'none'}")
        tool = self._tools[call.name]
        try:
            arguments = tool.arguments(call.arguments)
        except RowError as error:
            return _error(str(error))
        try:
            if inspect.iscoroutinefunction(tool.function):
                value = tool.function(**arguments)
            else:
                value = await asyncio.to_thread(_call, tool.function, arguments)
            return ToolResult(_encodable(_text(await value if inspect.isawaitable(value) else value)))
        except PawlError:
            raise
        except (Exception, SystemExit) as error:
            return _error(brief(error))


def _call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    try:
        return function(**arguments)
    except StopIteration as error:  # A future cannot hold this error, and would never finish.
        raise RuntimeError(brief(error)) from None


def _text(value: Any) -> str:
    if isinstance(value, dict | list | tuple | bool | None):
        try:
            return json.dumps(value, ensure_ascii=False, default=str)
        except (TypeError, ValueError):
            pass
    return str(value)


def _error(reason: str) -> ToolResult:
    return ToolResult(_encodable(f"Error: {reason}"), is_error=True)


def _encodable(text: str) -> str:
    """Replace each half of a surrogate pair, which tokenizers refuse."""
    return text.encode(errors="replace").decode()
