"""The syntaxes in which models write tool calls. Each splits a reply, without its reasoning, into text and calls.

transformers' own parser gives up on a whole reply for one malformed call, and strips the indentation of code in an
XML argument. So it serves only for formats that are not read here.
"""

import ast
import json
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from pawl.components.chat.probes import CALL_ID, TOOL_NAME
from pawl.components.episodes.turns import ToolCall

Properties = Mapping[str, Mapping[str, Any]]  # The schema of each argument, by tool.
ReplyPart = str | ToolCall

_BETWEEN_VALUES = re.compile(r"[\s,;]*")
_NAME = re.compile(r"""["']name["']\s*:\s*["']([\w.-]{1,64})["']""")


class Syntax(Protocol):
    def read(self, text: str, tools: Properties) -> Iterator[ReplyPart]:
        """Yield the calls and the text around them, in order."""


class _Tagged(ABC):
    """A syntax in which each call begins with the tag `opener`."""

    opener: str

    def read(self, text: str, tools: Properties) -> Iterator[ReplyPart]:
        at = 0
        while (start := text.find(self.opener, at)) >= 0:
            yield text[at:start]
            calls, at = self._read_calls(text, start + len(self.opener), tools)
            yield from calls
        yield text[at:]

    @abstractmethod
    def _read_calls(self, text: str, at: int, tools: Properties) -> tuple[list[ToolCall], int]:
        """Return the calls that begin at the index `at`, right after a tag, and the index at which they end."""


@dataclass(frozen=True)
class MarkedJson(_Tagged):
    """`{"name": ..., "arguments": {...}}`, or a list of those, after a tag: Hermes, Qwen, earlier Mistral."""

    opener: str
    closer: str  # May be empty.

    def _read_calls(self, text: str, at: int, tools: Properties) -> tuple[list[ToolCall], int]:
        try:
            values, end = _json_values(text, at)  # The JSON decides where a call ends, as its strings may hold a tag.
            if not text.startswith(self.closer, end):
                raise ValueError(f"it must end with {self.closer} right after its JSON")
        except ValueError as error:
            end = _end_of_call(text, at, self.opener, self.closer)
            return [_malformed(_name_in(text[at:end]), error)], end
        return list(map(_call_from_json, values)), end + len(self.closer)


class BareJson:
    """A reply that is nothing but `{"name": ..., "parameters": {...}}`: Llama 3. Other JSON is an answer."""

    def read(self, text: str, tools: Properties) -> Iterator[ReplyPart]:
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


class NamedJson(_Tagged):
    """`[TOOL_CALLS]name[ARGS]{...}`: later Mistral."""

    opener = "[TOOL_CALLS]"

    def _read_calls(self, text: str, at: int, tools: Properties) -> tuple[list[ToolCall], int]:
        found = re.compile(r"\s*([\w.-]*)\s*(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*").match(text, at)
        assert found  # Each part of the pattern is optional.
        try:
            if not found[1]:
                raise ValueError(f"it must be {self.opener}name[ARGS] and then a JSON object")
            arguments, end = _json_value(text, found.end())
        except ValueError as error:
            return [_malformed(found[1], error)], _end_of_call(text, found.end(), self.opener, "")
        return [_checked_call(found[1], arguments)], end


class Harmony:
    """`to=functions.name` in a message's header, and the arguments as its JSON body: gpt-oss."""

    def read(self, text: str, tools: Properties) -> Iterator[ReplyPart]:
        header, has_body, body = text.partition("<|message|>")
        if not (has_body and (found := re.search(r"to=(?:functions\.)?([\w.-]*)", header))):
            yield text
            return
        try:
            yield _checked_call(found[1], _json_value(body.strip() or "{}", 0)[0])
        except ValueError as error:
            yield _malformed(found[1], error)


class BareKeys(_Tagged):
    """`call:name{key:value}` between tags, which is JSON with bare keys and a token for the quotes: Gemma 4."""

    opener, _CLOSER, _QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
    # A string may hold anything, a closing tag included.
    _CALL = re.compile(r'\s*call:([\w.-]+)(\{(?:<\|"\|>.*?<\|"\|>|[^<])*+)<tool_call\|>', re.DOTALL)

    def _read_calls(self, text: str, at: int, tools: Properties) -> tuple[list[ToolCall], int]:
        if not (found := self._CALL.match(text, at)):
            name = re.compile(r"(?:\s*call:([\w.-]+))?").findall(text, at)[0]
            reason = "it must have the form call:NAME{KEY:VALUE}, with each string closed"
            return [_malformed(name, reason)], _end_of_call(text, at, self.opener, self._CLOSER)
        pieces = found[2].split(self._QUOTE)
        pieces[1::2] = map(json.dumps, pieces[1::2])
        pieces[::2] = (re.sub(r'(?<=[{,])\s*([^{}\[\],:"]+?)\s*:', r'"\1":', x) for x in pieces[::2])
        return [_checked_call(found[1], "".join(pieces))], found.end()


class Xml(_Tagged):
    """A syntax with an XML element for each argument, whose type is known only from the tool's schema."""

    opener = "<tool_call>"

    def __init__(self, head: str, argument: str, tail: str, form: str) -> None:
        """The pattern `head` captures the tool's name, and `argument` a name and a value. Errors quote `form`."""
        self._head, self._argument, self._tail = (re.compile(rf"\s*{x}", re.DOTALL) for x in (head, argument, tail))
        self._form = form

    def _read_calls(self, text: str, at: int, tools: Properties) -> tuple[list[ToolCall], int]:
        name, arguments = "", {}
        if found := self._head.match(text, at):
            name, at = found[1], found.end()
            while found := self._argument.match(text, at):
                arguments[found[1]] = _typed(found[2], tools.get(name, {}).get(found[1]))
                at = found.end()
            if tail := self._tail.match(text, at):
                return [_checked_call(name, arguments)], tail.end()
        end = _end_of_call(text, at, self.opener, "</tool_call>")
        return [_malformed(name, f"it must have the form {self._form}")], end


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


@dataclass(frozen=True)
class ByTokenizer:
    """The syntax of a tokenizer that comes with a `response_template`, as transformers parses it."""

    tokenizer: Any
    prompt: str

    def read(self, text: str, tools: Properties) -> Iterator[ReplyPart]:
        schemas = [{"name": name, "parameters": {"properties": x}} for name, x in tools.items()]
        try:
            message = self.tokenizer.parse_response(text, prefix=self.prompt, tools=schemas)
            functions = [call.get("function", call) for call in message.get("tool_calls") or []]
            calls = [_checked_call(x.get("name"), x.get("arguments", {})) for x in functions]
        except Exception as error:  # Its content parsers raise many types, for any one malformed call.
            yield _malformed("", f"{type(error).__name__}. Check its syntax")
        else:
            yield str(message.get("content") or "")
            yield from calls


def candidate_syntaxes(reply: str, tokenizer: Any, prompt: str) -> Iterator[Syntax]:
    """Yield the syntaxes that might read `reply`, which is a test call as the template writes it after `prompt`."""
    yield from (QWEN_XML, GLM_XML, NamedJson(), Harmony(), BareKeys())
    # JSON goes between all sorts of tags, so they are taken from the template.
    if found := re.search(r"(\[\s*)?\{.*\}(?(1)\s*\])", reply, re.DOTALL):
        opener, closer = reply[: found.start()].strip(), reply[found.end() :].strip()
        if TOOL_NAME not in opener + closer and CALL_ID not in opener + closer:
            yield BareJson() if opener in ("", "<|python_tag|>") else MarkedJson(opener, closer)
    if getattr(tokenizer, "response_template", None):
        yield ByTokenizer(tokenizer, prompt)


def _checked_call(name: object, arguments: object) -> ToolCall:
    """Return the call, which has an `error` if its name or arguments are not usable."""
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
    return _checked_call(value.get("name"), value.get("arguments", value.get("parameters", {})))


def _malformed(name: str, reason: object) -> ToolCall:
    return ToolCall(name, {}, f"the tool call could not be read: {reason}")


def _name_in(text: str) -> str:
    found = _NAME.search(text)
    return found[1] if found else ""


def _end_of_call(text: str, at: int, opener: str, closer: str) -> int:
    """Return the index at which a malformed call ends: after its closing tag, or else before the next call."""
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
        near = text[error.pos : error.pos + 20].split("<")[0].split("[")[0]  # A tag must not be echoed to the model.
        raise ValueError(f"invalid JSON ({error.msg.removesuffix(' at')}{near and f' at {near!r}'})") from None
    except (ValueError, RecursionError):
        raise ValueError("its JSON is nested too deeply, or has too long a number") from None


def _json_values(text: str, at: int) -> tuple[list[Any], int]:
    """Return one or more values, with lists unpacked, and the index after them and any white space."""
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
    """Parse an XML argument by its schema. Text that does not parse stays text, and the toolbox then refuses it."""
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
