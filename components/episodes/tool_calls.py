"""Finds out from a model's chat template how it writes tool calls, and reads those calls from its replies."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pawl.components.chat.probes import CALL_ID, TOOL_NAME
from pawl.components.chat.rendering import Renderer
from pawl.components.episodes.call_syntax import ByTokenizer, Properties, Syntax, candidate_syntaxes
from pawl.components.episodes.misuse import NO_TOOLS
from pawl.components.episodes.turns import ToolCall
from pawl.components.errors import RowError
from pawl.components.rows.messages import Conversation, Message, say, shared_start

_REASONING_TAGS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
_ADVICE = "Choose a model that was trained to call tools, or set model.chat_template; see docs/environments.md"

_PROBE = ToolCall(TOOL_NAME, {"words": "a b", "count": 2})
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
    open_tag: str = ""  # The tag that opens the reasoning, if the template writes it for the model.

    @staticmethod
    def of(renderer: Renderer) -> "CallFormat":
        """Return the format that reads back a test call as the template writes it. Raises `RowError` if none does."""
        try:
            prompt = _render(renderer)
            reply = _probe_reply(renderer, prompt)
        except ValueError as error:
            raise RowError(f"{NO_TOOLS}: {error}. {_ADVICE}") from None
        open_tag = next((tag for tag, _ in _REASONING_TAGS if prompt.rstrip().endswith(tag)), "")
        for syntax in candidate_syntaxes(reply, renderer.tokenizer, prompt):
            content, calls = CallFormat(syntax).parse(reply, _PROBE_TOOLS)
            if calls == [_PROBE] and _PROBE.name not in content:
                return CallFormat(syntax, open_tag)
        raise RowError(f"the chat template writes a tool call as {reply!r:.300}, which Pawl cannot read. {_ADVICE}")

    def parse(self, text: str, tools: Sequence[Any]) -> ParsedReply:
        """Split a reply, with its special tokens but without its stop token, into text and calls. Never raises."""
        # The tokenizer's own parser knows the tags of its reasoning, and has seen the prompt.
        start = 0 if isinstance(self.syntax, ByTokenizer) else _end_of_reasoning(text, self.open_tag)
        parts = list(self.syntax.read(text[start:], _properties(tools)))
        calls = [part for part in parts if isinstance(part, ToolCall)]
        content = text[:start] + "".join(part for part in parts if isinstance(part, str))
        return ParsedReply(content.strip() if calls else text, calls)


def _end_of_reasoning(text: str, open_tag: str) -> int:
    for opener, closer in _REASONING_TAGS:
        if opener == open_tag or text.lstrip().startswith(opener):
            return text.index(closer) + len(closer) if closer in text else len(text)
    return 0


def _properties(tools: Sequence[Any]) -> Properties:
    """Return the schemas of each tool's arguments. An agent may send tools of any shape."""

    def part(value: Any, name: str) -> dict[str, Any]:
        return value[name] if isinstance(value, dict) and isinstance(value.get(name), dict) else {}

    functions = (part(tool, "function") or tool for tool in tools or () if isinstance(tool, dict))
    return {x["name"]: part(part(x, "parameters"), "properties") for x in functions if isinstance(x.get("name"), str)}


def _render(renderer: Renderer, *reply: Message) -> str:
    return renderer.text(Conversation([say("user", "Hello."), *reply], _PROBE_TOOLS), to_continue=not reply)


def _probe_reply(renderer: Renderer, prompt: str) -> str:
    """Return what the model would write to make the test call, without reasoning or stop token."""
    if _PROBE.name not in prompt:
        raise RowError("the chat template does not show the tools to the model")
    before, _, after = _render(renderer, say("assistant", _PLAIN_REPLY)).partition(_PLAIN_REPLY)

    call = {"type": "function", "function": {"name": _PROBE.name, "arguments": _PROBE.arguments}}
    text = _render(renderer, say("assistant", "") | {"tool_calls": [{"id": CALL_ID} | call]})
    start = next((len(x) for x in (before, prompt) if text.startswith(x)), None)
    reply = text[shared_start(before, text) if start is None else start :].strip()
    reply = reply.removesuffix(after.strip()) if reply.endswith(after.strip()) else re.sub(r"<[^<>]*>$", "", reply)
    for _, closer in _REASONING_TAGS:
        reply = reply.rpartition(closer)[2]
    return reply.strip()
