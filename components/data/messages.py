"""Conversations in the form that chat templates read. Faults are `ValueError`s."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

Message = dict[str, Any]
# A message's content is always text. If it has `images`, this character stands at the place of each.
IMAGE_MARK = "\ufffc"
_IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64")

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython", "function")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
    "human": "user",
}


class Conversation(NamedTuple):
    messages: list[Message]
    tools: list[Any] | None = None
    given: int = 0  # How many messages the row marks as its prompt. No turn among them is an answer.
    is_text: bool = False  # The row is running text with no roles, so no chat template applies.

    def prompt(self) -> list[Message]:
        """The messages before the answer."""
        if self.given:
            return self.messages[: self.given]
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    def prompt_text(self) -> str:
        """The text of the prompt's last user message."""
        last = next(message for message in reversed(self.prompt()) if message["role"] == "user")
        return last["content"].replace(IMAGE_MARK, "").strip() if "images" in last else last["content"]

    def answers(self) -> list[int]:
        """The turns to learn from. OpenAI's format leaves a turn out by giving it weight 0."""
        turns = enumerate(self.messages[self.given :], self.given)
        return [index for index, turn in turns if turn["role"] == "assistant" and turn.get("weight", 1)]


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of their common prefix."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far quicker than comparing items.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def after_reasoning(reply: str) -> str:
    """What a grader reads of it."""
    return reply.rpartition("</think>")[2]


def read_messages(value: object, key: str) -> list[Message]:
    """From OpenAI's `{role, content}` or ShareGPT's `{from, value}`. `images` are as given, or None if they are not."""
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise ValueError(_not_messages(key))
    return [_read_message(turn, key) for turn in turns]


def from_json_text(value: Any, key: str) -> Any:
    """A CSV cell, and many a Parquet column, holds a list as its JSON."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        raise ValueError(f"{key!r} must be a list, or one written as JSON, not {value!r:.60}") from None


def _read_message(turn: Message, key: str) -> Message:
    role = turn.get("role")
    if len(turn) == 2 and role in ("user", "assistant", "system") and isinstance(turn.get("content"), str):
        return turn
    message = {name: value for name, value in turn.items() if value is not None}
    role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(role, str):
        raise ValueError(_not_messages(key))
    if role.strip().lower() not in _ROLES:
        raise ValueError(f"{key!r} has a turn by {role!r}; the roles are system, user, assistant and tool")
    if role == "function_call":
        calls = from_json_text(content, role)
        wrapped = [{"type": "function", "function": call} for call in (calls if isinstance(calls, list) else [calls])]
        content, message["tool_calls"] = None, wrapped
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(
        isinstance(x, dict) and isinstance(x.get("function", x), dict) for x in calls
    ):
        raise ValueError(f'{key!r}: "tool_calls" must be a list of objects')
    if not calls:
        message.pop("tool_calls", None)
    text, images = _content("" if calls and content is None else content, message.pop("images", []), key)
    return say(_ROLES[role.strip().lower()], text) | message | ({"images": images} if images else {})


def _content(content: object, listed: object, key: str) -> tuple[str, list[Any]]:
    """The text and the images. Those that are `listed` beside it, as in Ollama's form, come first unless marked."""
    if not isinstance(listed, list):
        raise ValueError(f'{key!r}: "images" must be a list')
    if isinstance(content, str):
        if not listed or content.count(IMAGE_MARK) == len(listed):
            return content, listed
        content = [{"text": content}]
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError(_not_messages(key))
    pieces, images = [IMAGE_MARK] * len(listed), list(listed)
    for part in content:
        if part.get("type") in _IMAGE_PARTS:
            pieces.append(IMAGE_MARK)
            images.append(_source(part))
        elif isinstance(part.get("text"), str):
            pieces.append(part["text"].replace(IMAGE_MARK, ""))
        else:
            raise ValueError(f"{key!r} has content of type {part.get('type')!r}, and only text and images can be read")
    return "".join(pieces), images


def _source(part: Message) -> Any:
    return next((part[name] for name in _SOURCE_KEYS if part.get(name) is not None), None)


def _not_messages(key: str) -> str:
    return f'{key!r} must be text, or messages that each have text as "role" and "content"'
