"""The ways in which models write tool calls. Each reads a reply, without its reasoning, into text and calls.

transformers' own parser gives up on a whole reply for one malformed call, and strips the indentation of code in an
XML argument. So it serves only for formats that are not read here.
"""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pawl.components.episodes.toolbox import ToolCall

Properties = Mapping[str, Mapping[str, Any]]  # The schema of each argument, by tool.
Piece = str | ToolCall

_BETWEEN_VALUES = re.compile(r"[\s,;]*")
_NAME = re.compile(r"""["']name["']\s*:\s*["']([\w.-]{1,64})["']""")


class Syntax(Protocol):
    def read(self, text: str, tools: Properties) -> Iterator[Piece]:
        """The text outside calls and the calls, in order."""


@dataclass(frozen=True)
class MarkedJson:
    """`{"name": ..., "arguments": {...}}`, or a list of those, after a marker: Hermes, Qwen, earlier Mistral."""

    opener: str
    closer: str  # May be empty.

    def read(self, text: str, tools: Properties) -> Iterator[Piece]:
        at = 0
        while (start := text.find(self.opener, at)) >= 0:
            yield text[at:start]
            at = start + len(self.opener)
            try:
                # The JSON decides where a call ends, since a marker may occur in one of its strings.
                values, end = _json_values(text, at)
                if not text.startswith(self.closer, end):
                    raise ValueError(f"it must end with {self.closer} right after its JSON")
            except ValueError as error:
                end = _end_of_call(text, at, self.opener, self.closer)
                yield _malformed(_name_in(text[at:end]), error)
                at = end
            else:
                yield from map(_call_from_json, values)
                at = end + len(self.closer)
        yield text[at:]


@dataclass(frozen=True)
class BareJson:
    """A reply that is nothing but `{"name": ..., "parameters": {...}}`: Llama 3. Other JSON is an answer."""

    def read(self, text: str, tools: Properties) -> Iterator[Piece]:
        body = text.strip().removeprefix("<|python_tag|>").lstrip()
        name = _name_in(body)
        is_like_call = name in tools or (name and re.search(r"""["'](parameters|arguments)["']\s*:""", body))
        if "<|python_tag|>" not in text[: text.find(body)] and not (body.startswith(("{", "[")) and is_like_call):
            yield text
            return
        try:
            values, at = _json_values(body, 0)
        except ValueError as error:
            yield _malformed(name, error)
        else:
            yield from map(_call_from_json, values)
            yield body[at:]


@dataclass(frozen=True)
class NamedJson:
    """`[TOOL_CALLS]name[ARGS]{...}`: later Mistral."""

    def read(self, text: str, tools: Properties) -> Iterator[Piece]:
        opener, at = "[TOOL_CALLS]", 0
        header = re.compile(r"\s*([\w.-]*)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*")
        while (start := text.find(opener, at)) >= 0:
            yield text[at:start]
            found = header.match(text, start + len(opener))
            assert found  # Each of its parts is optional.
            try:
                if not found[1]:
                    raise ValueError(f"it must be {opener}name[ARGS] and then a JSON object")
                arguments, at = _json_value(text, found.end())
                yield checked_call(found[1], arguments)
            except ValueError as error:
                at = _end_of_call(text, found.end(), opener, "")
                yield _malformed(found[1], error)
        yield text[at:]


@dataclass(frozen=True)
class Xml:
    """An element for each argument, whose type only the tool's schema tells."""

    head: str  # Patterns. This one captures the tool's name, and the next an argument's name and value.
    argument: str
    tail: str
    form: str  # For the model, when it gets it wrong.

    def read(self, text: str, tools: Properties) -> Iterator[Piece]:
        opener, closer, at = "<tool_call>", "</tool_call>", 0
        head, argument, tail = (re.compile(rf"\s*{x}", re.DOTALL) for x in (self.head, self.argument, self.tail))
        while (start := text.find(opener, at)) >= 0:
            yield text[at:start]
            at = start + len(opener)
            name, arguments, end = "", {}, None
            if found := head.match(text, at):
                name, at = found[1], found.end()
                while found := argument.match(text, at):
                    arguments[found[1]] = _typed(found[2], tools.get(name, {}).get(found[1]))
                    at = found.end()
                end = tail.match(text, at)
            at = end.end() if end else _end_of_call(text, at, opener, closer)
            yield checked_call(name, arguments) if end else _malformed(name, f"it must have the form {self.form}")
        yield text[at:]


QWEN_XML = Xml(
    head=r"<function=([^<>\s]+)>",
    # Only the template's own newline at each end is dropped. An unclosed argument must not swallow the next.
    argument=r"<parameter=([^<>\s]+)>\n?((?:(?!\n<parameter=).)*?)\n?</parameter>",
    tail=r"</function>\s*</tool_call>",
    form="<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>",
)
GLM_XML = Xml(
    head=r"([\w.-]+)",
    argument=r"<arg_key>([^<>\s]+)</arg_key>\s*<arg_value>((?:(?!<arg_key>).)*?)</arg_value>",
    tail=r"</tool_call>",
    form="<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>",
)


def checked_call(name: object, arguments: object) -> ToolCall:
    if not isinstance(name, str) or not name or not name.isprintable():
        return _malformed("", 'it needs the name of a tool as its "name"')
    try:
        if isinstance(arguments, str):  # As OpenAI's API has them.
            arguments = json.loads(arguments)
        json.dumps(arguments, allow_nan=False, ensure_ascii=False).encode()  # They will be stored and sent.
    except (ValueError, TypeError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        return _malformed(name, "its arguments must be a valid JSON object")
    return ToolCall(name, arguments)


def _call_from_json(value: Any) -> ToolCall:
    if not isinstance(value, dict):
        return _malformed("", 'it must be a JSON object with a "name"')
    return checked_call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def _malformed(name: str, reason: object) -> ToolCall:
    return ToolCall(name, {}, f"the tool call could not be read: {reason}")


def _name_in(text: str) -> str:
    found = _NAME.search(text)
    return found[1] if found else ""


def _end_of_call(text: str, at: int, opener: str, closer: str) -> int:
    """Of one that cannot be read: after its closer, or else before the next call."""
    following = text.find(opener, at)
    limit = len(text) if following < 0 else following
    close = text.find(closer, at, limit + len(closer)) if closer else -1
    return limit if close < 0 else close + len(closer)


def _json_value(text: str, at: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, at)
    except json.JSONDecodeError as error:
        if error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated"):
            raise ValueError("its JSON is cut off") from None
        near = text[error.pos : error.pos + 20].split("<")[0].split("[")[0]  # A marker must not be echoed as one.
        raise ValueError(f"invalid JSON ({error.msg.removesuffix(' at')}{near and f' at {near!r}'})") from None
    except (ValueError, RecursionError):
        raise ValueError("its JSON is nested too deeply, or has too long a number") from None


def _json_values(text: str, at: int) -> tuple[list[Any], int]:
    """One value or more, with lists unpacked, and the place after them and any white space."""
    values: list[Any] = []
    at = _skip(text, at)
    while not values or text.startswith("{", at):
        value, at = _json_value(text, at)
        values += value if isinstance(value, list) and value else [value]
        at = _skip(text, at)
    return values, at


def _skip(text: str, at: int) -> int:
    found = _BETWEEN_VALUES.match(text, at)
    return found.end() if found else at


def _typed(text: str, schema: Any) -> Any:
    """Text that is not of the declared type stays text, and the toolbox then says what is wrong with it."""
    types = _types(schema)
    if "null" in types and text.strip() in ("null", "None"):
        return None
    if "string" in types:
        return text
    for read in (json.loads, ast.literal_eval):  # Some templates write values as Python does: True, ['a'].
        try:
            value = read(text.strip())
            return json.loads(json.dumps(value, allow_nan=False))
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, OverflowError):
            continue
    return text


def _types(schema: Any) -> list[Any]:
    if not isinstance(schema, Mapping):
        return []
    declared = schema.get("type", [])
    types = list(declared) if isinstance(declared, list) else [declared]
    for options in (schema.get("anyOf"), schema.get("oneOf")):
        types += [name for option in options for name in _types(option)] if isinstance(options, list) else []
    return types + (["null"] if schema.get("nullable") else [])
