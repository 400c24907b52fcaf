"""Finding out how a model writes tool calls, from its chat template, and reading them from its replies."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pawl.components.data.messages import Conversation, Message, say, shared_start
from pawl.components.data.rendering import Renderer
from pawl.components.episodes.call_syntax import (
    GLM_XML,
    QWEN_XML,
    BareJson,
    MarkedJson,
    NamedJson,
    Piece,
    Properties,
    Syntax,
    checked_call,
)
from pawl.components.episodes.toolbox import ToolCall

_THOUGHT_MARKS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_ADVICE = "Choose a model that was trained to call tools, or set model.chat_template; see docs/environments.md"

_PROBE = ToolCall("pawl_probe", {"words": "a b", "count": 2})
_PROBE_TYPES = {
    "words": {"type": "string", "description": "Some words."},
    "count": {"type": "integer", "description": "A number."},
}
_PROBE_PARAMETERS = {"type": "object", "properties": _PROBE_TYPES, "required": list(_PROBE_TYPES)}
_PROBE_TOOLS = [
    {"type": "function", "function": {"name": _PROBE.name, "description": "A test.", "parameters": _PROBE_PARAMETERS}}
]
_PLAIN_REPLY = "pawl-plain-reply"


class ParsedReply(NamedTuple):
    content: str  # The reply without its calls. Reasoning stays in it.
    calls: list[ToolCall]


@dataclass(frozen=True)
class CallFormat:
    syntax: Syntax
    open_thought: str = ""  # The mark with which the template begins the reasoning on the model's behalf, if it does.

    @staticmethod
    def of(renderer: Renderer) -> "CallFormat":
        """The format that reads back a call as the template writes it. Faults are `ValueError`s."""
        try:
            prompt = _render(renderer)
            reply = _probe_reply(renderer, prompt)
        except ValueError as error:
            reason = str(error).removesuffix("; see model.chat_template").replace("it has", "the conversation has")
            raise ValueError(f"the model cannot be given tools: {reason}. {_ADVICE}") from None
        open_thought = next((mark for mark, _ in _THOUGHT_MARKS if prompt.rstrip().endswith(mark)), "")
        for syntax in _candidates(reply, renderer, prompt):
            content, calls = CallFormat(syntax).parse(reply, _PROBE_TOOLS)
            if calls == [_PROBE] and _PROBE.name not in content:
                return CallFormat(syntax, open_thought)
        raise ValueError(f"the chat template writes a tool call as {reply!r:.300}, which Pawl cannot read. {_ADVICE}")

    def parse(self, text: str, tools: Sequence[Any]) -> ParsedReply:
        """`text` has its special tokens, but not the one that it stopped on. Never raises."""
        # The tokenizer's own parser knows the marks of its reasoning, and has seen the prompt.
        start = 0 if isinstance(self.syntax, _ByTokenizer) else _end_of_thought(text, self.open_thought)
        pieces = list(self.syntax.read(text[start:], _properties(tools)))
        calls = [piece for piece in pieces if isinstance(piece, ToolCall)]
        content = text[:start] + "".join(piece for piece in pieces if isinstance(piece, str))
        return ParsedReply(content.strip() if calls else text, calls)


@dataclass(frozen=True)
class _ByTokenizer:
    """For a tokenizer that comes with a `response_template`."""

    tokenizer: Any
    prompt: str

    def read(self, text: str, tools: Properties) -> Iterator[Piece]:
        schemas = [{"name": name, "parameters": {"properties": own}} for name, own in tools.items()]
        try:
            message = self.tokenizer.parse_response(text, prefix=self.prompt, tools=schemas)
            functions = [call.get("function", call) for call in message.get("tool_calls") or []]
            calls = [checked_call(x.get("name"), x.get("arguments", {})) for x in functions]
        except Exception as error:  # Its content parsers raise many types, for any one malformed call.
            yield ToolCall("", {}, f"the tool call could not be read: {type(error).__name__}. Check its syntax")
        else:
            yield str(message.get("content") or "")
            yield from calls


def _end_of_thought(text: str, open_thought: str) -> int:
    for opener, closer in _THOUGHT_MARKS:
        if opener == open_thought or text.lstrip().startswith(opener):
            return text.index(closer) + len(closer) if closer in text else len(text)
    return 0


def _properties(tools: Sequence[Any]) -> Properties:
    """The schemas may be an agent's, and so of any shape."""

    def part(value: Any, name: str) -> dict[str, Any]:
        return value[name] if isinstance(value, dict) and isinstance(value.get(name), dict) else {}

    functions = (part(tool, "function") or tool for tool in tools or () if isinstance(tool, dict))
    return {x["name"]: part(part(x, "parameters"), "properties") for x in functions if isinstance(x.get("name"), str)}


def _render(renderer: Renderer, *reply: Message) -> str:
    return renderer.text(Conversation([say("user", "Hello."), *reply], _PROBE_TOOLS), to_continue=not reply)


def _probe_reply(renderer: Renderer, prompt: str) -> str:
    """What the model would have written to make the probe's call, without reasoning or stop token."""
    if _PROBE.name not in prompt:
        raise ValueError("the chat template does not show them to it")
    before, _, after = _render(renderer, say("assistant", _PLAIN_REPLY)).partition(_PLAIN_REPLY)

    def calling(arguments: object) -> str:
        # Mistral's templates insist on an id of nine letters and digits.
        call = {"id": "probe0001", "type": "function", "function": {"name": _PROBE.name, "arguments": arguments}}
        return _render(renderer, say("assistant", "") | {"tool_calls": [call]})

    try:
        text = calling(_PROBE.arguments)
    except ValueError:  # Some templates take the arguments only as JSON text.
        text = calling(json.dumps(_PROBE.arguments))
    start = next((len(x) for x in (before, prompt) if text.startswith(x)), None)
    reply = text[shared_start(before, text) if start is None else start :].strip()
    reply = reply.removesuffix(after.strip()) if reply.endswith(after.strip()) else re.sub(r"<[^<>]*>$", "", reply)
    for _, closer in _THOUGHT_MARKS:
        reply = reply.rpartition(closer)[2]
    return reply.strip()


def _candidates(reply: str, renderer: Renderer, prompt: str) -> Iterator[Syntax]:
    yield from (QWEN_XML, GLM_XML, NamedJson())
    # JSON goes between all sorts of marks, so they are taken from the template.
    if found := re.search(r"(\[\s*)?\{.*\}(?(1)\s*\])", reply, re.DOTALL):
        opener, closer = reply[: found.start()].strip(), reply[found.end() :].strip()
        if _PROBE.name not in opener + closer and "probe0001" not in opener + closer:
            yield BareJson() if opener in ("", "<|python_tag|>") else MarkedJson(opener, closer)
    if getattr(renderer.tokenizer, "response_template", None):
        yield _ByTokenizer(renderer.tokenizer, prompt)
