"""Texts and the messages of episodes, in the form and at the length that the page shows."""

import json
from collections.abc import Iterator
from typing import Any

from pawl.components.records import Row

LONGEST_TEXT = 40_000


def clipped(text: str, limit: int = LONGEST_TEXT) -> str | list[str | int]:
    """Return the text, or else its start, the number of characters that are left out, and its end."""
    return text if len(text) <= limit else [text[: limit // 2], len(text) - limit, text[-(limit // 2) :]]


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def message_parts(message: Row) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each part of a chat message, or of an item from NeMo Gym."""
    if message.get("reasoning_content"):
        yield "reasoning", as_text(message["reasoning_content"])
    if message.get("type") == "function_call":
        yield "call", _call(message)
    elif message.get("type") == "function_call_output":
        yield "text", as_text(message.get("output"))
    elif message.get("type") == "reasoning":
        yield from (("reasoning", text) for text in _contents(message.get("summary")))
    yield from (("text", text) for text in _contents(message.get("content")))
    for call in message.get("tool_calls") or ():
        yield "call", _call(call.get("function", call))


def turn_of(message: Row) -> dict[str, Any]:
    is_result = message.get("type") == "function_call_output"
    return {
        "role": as_text(message.get("role") or ("tool" if is_result else "assistant")),
        "name": as_text(message.get("name") or "") if message.get("role") else "",
        "parts": [[kind, clipped(text)] for kind, text in message_parts(message)],
    }


def _call(function: Row) -> str:
    return f"{function.get('name')}({as_text(function.get('arguments', ''))})"


def _contents(content: Any) -> Iterator[str]:
    for part in content if isinstance(content, list) else [content] if content else []:
        if isinstance(part, dict) and "type" in part:
            yield as_text(part["text"]) if "text" in part else f"[{part['type']}]"
        else:
            yield as_text(part)
