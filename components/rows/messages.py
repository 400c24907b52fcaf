"""Conversations in the form that chat templates read, and readers for the published message formats."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pawl.components.errors import RowError
from pawl.components.rows.columns import plain_name
from pawl.components.rows.reasoning import REASONING_FIELDS, is_thinking, stated_reasoning
from pawl.components.rows.tool_calls import from_json_text, read_calls

Message = dict[str, Any]
# A message's content is always text. If it has `images`, this character marks the position of each.
IMAGE_MARK = "\ufffc"
IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64", "value")
_CALL_KINDS = ("function_call", "tool_call", "tool_use")  # As a role, or as the type of a part.

SYSTEM_ROLES = ("system", "developer")
_ROLES = {
    **{role: role for role in (*SYSTEM_ROLES, "user", "assistant", "tool")},
    **dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model", "bot", *_CALL_KINDS), "assistant"),
    **dict.fromkeys(
        ("observation", "function", "function_response", "tool_response", "ipython", "environment"), "tool"
    ),
    "human": "user",
}
# The names under which other trainers flag whether a turn is trained on, each with the value that means yes.
_TURN_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask", "label"), True),
    **dict.fromkeys(("train", "training", "trainable", "learn"), True),
    **dict.fromkeys(("mask", "masked"), False),
}
_TRUTHS = {**dict.fromkeys(("true", "1", "1.0"), True), **dict.fromkeys(("false", "0", "0.0"), False)}
_FLAGS = ("prefix", "partial")  # Mistral and DeepSeek flag a prefill with the first, and Kimi with the second.
_UNFINISHED = re.compile(r"([:,=(\[{]\s*|<\w+>\s*|```\w+\s*|\w +|\.\.\.\s*)\Z")
_RESULT = re.compile(r"\\boxed\{.*\}|####|</answer>")


class Conversation(NamedTuple):
    """A row's or a request's messages, with all else that a chat template needs to render them."""

    messages: list[Message]
    tools: list[Any] | None = None
    given: int = 0  # The number of messages that the row marks as its prompt. None of them is trained on.
    is_text: bool = False  # The row is running text with no roles, so no chat template applies.
    prefill: str = ""  # The start of the first answer, which the prompt supplies. That message holds only the rest.
    template_kwargs: dict[str, Any] | None = None  # From the row or the request. They override the recipe's.

    def before(self, turn: int) -> "Conversation":
        return self._replace(messages=self.messages[:turn])

    def with_message(self, turn: int, message: Message) -> "Conversation":
        return self._replace(messages=[*self.messages[:turn], message, *self.messages[turn + 1 :]])

    def prompt(self) -> list[Message]:
        """Return the messages before the answer."""
        if self.given:
            return self.messages[: self.given]
        return self.messages[:-1] if self.messages[-1]["role"] == "assistant" else self.messages

    def prompt_text(self) -> str:
        """Return the text of the prompt's last user message."""
        last = next(message for message in reversed(self.prompt()) if message["role"] == "user")
        return last["content"].replace(IMAGE_MARK, "").strip() if "images" in last else last["content"]

    def answers(self) -> list[int]:
        """Return the indices of the assistant turns to train on. A turn that a flag excludes has weight 0."""
        turns = enumerate(self.messages[self.given :], self.given)
        return [index for index, turn in turns if turn["role"] == "assistant" and turn.get("weight", 1)]


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def shared_start(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix of two sequences."""
    low, high = 0, min(len(first), len(second))
    while low < high:  # Comparing slices is far quicker than comparing items.
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle - 1)
    return low


def truth(value: object) -> bool | None:
    """Read a flag, which a CSV file holds as text. Return None if it is neither true nor false."""
    return _TRUTHS.get(str(value).strip().lower())


def read_messages(value: object, key: str) -> list[Message]:
    """Read OpenAI's `{role, content}` or ShareGPT's `{from, value}`. An image with no source is listed as None."""
    turns = [value] if isinstance(value, dict) else value
    if isinstance(turns, list) and all(isinstance(turn, str) and turn.startswith("{") for turn in turns):
        turns = [from_json_text(turn, key) for turn in turns]  # Parquet stores messages of mixed shapes as JSON text.
    if not isinstance(turns, list) or not turns or not all(isinstance(turn, dict) for turn in turns):
        raise _not_messages(key)
    messages: list[Message] = []
    for turn in turns:
        if len(turn) == 2 and turn.get("role") in ("user", "assistant", "system") and type(turn.get("content")) is str:
            _add_turn(messages, turn, is_call=False)
            continue
        for each in _split_tool_results(_as_message(turn)):
            kind = str(each.get("role") or each.get("from")).strip().lower()
            _add_turn(messages, _read_message(each, key), is_call=kind in _CALL_KINDS)
    return messages


def _as_message(item: Message) -> Message:
    """Convert an item of OpenAI's Responses API or a Harmony message to a chat message. Return others unchanged."""
    kind = None if item.get("role") or item.get("from") else item.get("type")
    flags = {name: value for name, value in item.items() if name in _TURN_FLAGS}
    if kind == "function_call":
        call = {"id": item.get("call_id"), "name": item.get("name"), "arguments": item.get("arguments")}
        return flags | {"role": kind, "content": call}
    if kind == "function_call_output":
        return {"role": "tool", "content": item.get("output"), "tool_call_id": item.get("call_id")}
    if item.get("role") == "assistant" and str(item.get("recipient")).startswith("functions."):
        call = {"name": item["recipient"].removeprefix("functions."), "arguments": _plain_text(item.get("content"))}
        return flags | {"role": "function_call", "content": call}
    if kind == "reasoning" or (item.get("role") == "assistant" and item.get("channel") == "analysis"):
        return flags | say("assistant", "") | {"reasoning_content": item.get("content") or item.get("summary")}
    return item


def _add_turn(messages: list[Message], message: Message, is_call: bool) -> None:
    """Append a message, or merge it into the last: some formats split one turn into its reasoning and each call."""
    last = messages[-1] if messages else {}
    may_merge = last.get("role") == message["role"] == "assistant" and not stated_reasoning(message)
    if may_merge and (is_call or (stated_reasoning(last) and not last["content"] and "tool_calls" not in last)):
        calls = [*last.get("tool_calls", ()), *message.get("tool_calls", ())]
        whole = last | message | {"content": last["content"] + message["content"]}
        messages[-1] = whole | ({"tool_calls": calls} if calls else {})
        if not last.get("weight", 1):
            messages[-1]["weight"] = 0
    else:
        messages.append(message)


def _split_tool_results(turn: Message) -> Iterator[Message]:
    """Yield a separate message for each tool result that Anthropic's format puts inside a user turn."""
    parts = turn["content"] if isinstance(turn.get("content"), list) else []
    results = [part for part in parts if isinstance(part, dict) and part.get("type") == "tool_result"]
    for part in results:
        yield {"role": "tool", "content": part.get("content") or "", "tool_call_id": part.get("tool_use_id")}
    if not results:
        yield turn
    elif rest := [part for part in parts if part not in results]:
        yield turn | {"content": rest}


def _read_message(turn: Message, key: str) -> Message:
    message = {name: value for name, value in turn.items() if value is not None}
    written_role = message.pop("role" if "role" in message else "from", None)
    content = message.pop("content" if "content" in message else "value", None)
    if not isinstance(written_role, str):
        raise _not_messages(key)
    kind = written_role.strip().lower()
    if (role := _ROLES.get(kind)) is None:
        raise RowError(f"{key!r} has a turn by {written_role!r}; the roles are system, user, assistant and tool")
    calls = read_calls(message.pop("tool_calls", None) or message.pop("function_call", None) or [], "tool_calls")
    if kind in _CALL_KINDS:
        content, calls = None, calls + read_calls(content, kind)
    if role == "tool" and content is not None and not isinstance(content, str) and not _are_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    if role == "assistant":
        if isinstance(content, list):
            content, reasoning, more_calls = _sorted_parts(content)
            calls += more_calls
            message |= {"reasoning_content": reasoning} if reasoning else {}
        message = {name: x for name, x in message.items() if name not in REASONING_FIELDS or x}
        for name in REASONING_FIELDS:
            if isinstance(message.get(name), list | dict):
                message[name] = _plain_text(message[name])
                if message[name] is None:
                    raise RowError(f'{key!r} has a turn whose "{name}" is not text')
        content = content or message.get("refusal") or content
        if not _is_trained_on(message, key):
            message["weight"] = 0
    text, images = _content("" if calls and content is None else content, message.pop("images", []), key)
    return say(role, text) | message | {name: x for name, x in (("tool_calls", calls), ("images", images)) if x}


def _is_trained_on(message: Message, key: str) -> bool:
    if message.get("train_detail"):
        raise RowError(f'{key!r} has a turn with "train_detail", but a turn is learnt whole or not at all')
    flags = {name: truth(value) for name, value in message.items() if name in _TURN_FLAGS}
    for name, value in flags.items():
        if value is None and name != "label":  # A label may also be a class.
            raise RowError(
                f'{key!r} has a turn with "{name}": {message[name]!r:.60}, but a turn is learnt in full or not at all: '
                "write 1 or 0"
            )
    return all(value in (None, _TURN_FLAGS[name]) for name, value in flags.items())


def _are_parts(content: object) -> bool:
    """Return whether a tool's result is a list of parts, and not data that happens to be a list."""
    kinds = (*IMAGE_PARTS, "text", "input_text", "output_text", "audio", "input_audio", "video", "file")
    parts = content if isinstance(content, list) and content else [None]
    return all(isinstance(part, dict) and (part.get("type") in kinds or part.keys() == {"text"}) for part in parts)


def _sorted_parts(parts: list[Any]) -> tuple[list[Any], str, list[Message]]:
    """Sort an assistant's parts into its content, its reasoning and its calls."""
    content, thoughts, calls = [], [], []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in _CALL_KINDS:
            calls += read_calls(part.get("value") or part, kind)
        elif kind in REASONING_FIELDS and (thought := _text_of(part)) is not None:
            thoughts.append(thought)
        else:
            content.append(part)
    return content, "\n".join(thoughts), calls


def _content(content: object, listed: object, key: str) -> tuple[str, list[Any]]:
    """Return a message's text and images. Images `listed` beside it, as Ollama's are, come first unless marked."""
    if not isinstance(listed, list):
        raise RowError(f'{key!r}: "images" must be a list')
    if isinstance(content, str):
        if not listed or content.count(IMAGE_MARK) == len(listed):
            return content, listed
        content = [content]
    if not isinstance(content, list) or not all(isinstance(part, dict | str) for part in content):
        raise _not_messages(key)
    pieces, images = [IMAGE_MARK] * len(listed), list(listed)
    for part in ({"text": part} if isinstance(part, str) else part for part in content):
        if part.get("type") in IMAGE_PARTS:
            pieces.append(IMAGE_MARK)
            images.append(next((part[name] for name in _SOURCE_KEYS if part.get(name) is not None), None))
        elif (text := _text_of(part)) is not None:
            # As in vLLM, a line break separates two texts that would otherwise run into each other.
            touches = pieces and pieces[-1] != IMAGE_MARK and pieces[-1][-1].strip() and text[:1].strip()
            pieces += filter(None, ["\n" if touches else "", text.replace(IMAGE_MARK, "")])
        elif part.get("type") == "text":
            raise RowError(f'{key!r} has a part of type "text" with no text as its "text"')
        else:
            raise RowError(f"{key!r} has content of type {part.get('type')!r}, and only text and images can be read")
    return "".join(pieces), images


def _text_of(part: Message) -> str | None:
    kind = part.get("type")
    names = ("text", "value", "content", kind) if kind in ("text", "refusal", *REASONING_FIELDS) else ("text",)
    return next((text for name in names if (text := _plain_text(part.get(name))) is not None), None)


def _plain_text(value: object) -> str | None:
    """Return the text of a string or of parts that each have one, and None for anything else."""
    parts = value if isinstance(value, list) else [value]
    texts = [part.get("text") if isinstance(part, dict) else part for part in parts]
    return "\n".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else None


def _not_messages(key: str) -> RowError:
    return RowError(f'{key!r} must be text, or messages that each have text as "role" and "content"')


def is_flagged(turn: Message) -> bool:
    return any(truth(turn.get(name)) for name in _FLAGS)


def is_prefill(turn: Message, column: str, answer: object) -> bool:
    """Return whether the last turn of `column` is a prefill. `answer` is the answer in another column, or None.

    As in TRL, a column named `prompt` holds no answer. Under other names, such as `messages`, many datasets keep a
    worked solution beside the result, and it must not be shown to the model, so the turn has to look unfinished.
    """
    text, expected = turn["content"], "" if answer is None else str(answer).strip()
    if is_flagged(turn):
        return True
    if "tool_calls" in turn or stated_reasoning(turn) or text.strip() in ("", expected) or _RESULT.search(text):
        return False
    if plain_name(column) == "prompt":
        return True
    lacks_the_number = expected.lstrip("-").replace(".", "").isdigit() and not re.search(r"\d", text)
    return answer is not None and (is_thinking(text) or lacks_the_number or bool(_UNFINISHED.search(text[-40:])))
