"""Finds out, by rendering small test conversations, what input a chat template takes and what its output looks like.

A template can be any program, so Pawl does not parse it: it puts a sentinel in a message and finds it in the output.
"""

import hashlib
import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

from pawl.components.errors import RowError
from pawl.components.rows.messages import SYSTEM_ROLES, Conversation, Message, say, shared_start
from pawl.components.rows.reasoning import stated_reasoning
from pawl.components.rows.tool_calls import parsed_arguments, with_arguments

Render = Callable[[Conversation, bool], str]  # The flag is `add_generation_prompt`.
_SHORT_ID = re.compile("[A-Za-z0-9]{9}")
_RESULT_ROLES = ("tool", "ipython", "function", "observation", "environment")
_TAG = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_ANY_FORMAT = re.compile(
    r"(<s>|<bos>|<\|begin_of_text\|>|<.begin.of.sentence.>|\[gMASK\]<sop>)?\s*"
    r"((<\|im_start\|>|<\|start_header_id\|>|<start_of_turn>|<\|turn>|<\|start\|>)(system|user)(\n|<)"
    r"|\[INST\].*\[/INST\]|<\|(system|user)\|>.*<\|assistant\|>|<.User.>.*<.Assistant.>)",
    re.DOTALL,
)


def sentinel(number: int) -> str:
    """Return a text that no template contains. It is digits, which filters such as `tojson` and `upper` leave alone."""
    return f"73918{number:06d}48265"


FIRST, SECOND = sentinel(0), sentinel(1)
TOOL_NAME = "pawl_probe"
_SCHEMA = {"type": "object", "properties": {"x": {"type": "string", "description": "Some words."}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": TOOL_NAME, "description": "A test.", "parameters": _SCHEMA}}
CALL_ID = "probe0001"  # Mistral's templates insist on nine letters and digits.


def calling(*values: str, id: str = CALL_ID) -> Message:
    """Return an assistant's turn that calls the probe's tool once with each value."""
    functions = ({"name": TOOL_NAME, "arguments": {"x": value}} for value in values)
    return say("assistant", "") | {"tool_calls": [{"id": id, "type": "function", "function": x} for x in functions]}


def result(text: str) -> Message:
    return say("tool", text) | {"tool_call_id": CALL_ID, "name": TOOL_NAME}


def render_probe(render: Render, *messages: Message, to_continue: bool = False, with_tool: bool = False) -> str:
    """Render these messages, or return an empty string if the template refuses them."""
    with suppress(ValueError):
        return render(Conversation(list(messages), [TOOL] if with_tool else None), to_continue)
    return ""


def after(text: str, first: str, second: str = SECOND) -> str:
    """Return what lies between the two sentinels, or after the first if the second is not there."""
    return text.rpartition(first)[2].partition(second)[0] if first in text else ""


@dataclass(frozen=True)
class TemplateTraits:
    """The ways in which one template's input differs from OpenAI's message format."""

    needs_parts: bool = False  # A message's content must be a list of parts, and not a string.
    knows_developer: bool = False
    has_one_system: bool = False  # It shows only the first of several system messages.
    result_role: str = "tool"
    bare_tools: bool = False  # Tools come without the `{type, function}` wrapper.
    bare_calls: bool = False  # So do calls.
    arguments: Literal["object", "text", "either"] = "object"
    needs_ids: bool = False  # It pairs each result with its call by their id.
    short_ids: bool = False

    def adapted(self, conversation: Conversation) -> Conversation:
        """Return the conversation as the template must be given it."""
        messages, tools = conversation.messages, conversation.tools
        if self.has_one_system:
            messages = _with_one_system(messages)
        if self.needs_ids:
            messages = _with_ids(messages, self.short_ids)
        if tools and self.bare_tools:
            tools = [tool.get("function", tool) for tool in tools]
        return conversation._replace(messages=list(map(self._adapted_message, messages)), tools=tools)

    def _adapted_message(self, message: Message) -> Message:
        if message["role"] == "tool":
            message = message | {"role": self.result_role}
        elif message["role"] == "developer" and not self.knows_developer:
            message = message | {"role": "system"}
        if self.needs_parts and isinstance(message["content"], str):
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if "tool_calls" in message:
            message = message | {"tool_calls": list(map(self._adapted_call, message["tool_calls"]))}
        if "reasoning" not in message and (reasoning := stated_reasoning(message)):
            message = message | {"reasoning": reasoning}  # transformers fills in the other two names.
        return message

    def _adapted_call(self, call: Message) -> Message:
        written, parsed = call["function"]["arguments"], parsed_arguments(call["function"])
        is_object_text = isinstance(written, str) and written.lstrip().startswith("{")
        if self.arguments == "object" or not is_object_text:
            call = with_arguments(call, json.dumps(parsed, ensure_ascii=False) if self.arguments == "text" else parsed)
        return {name: call[name] for name in ("id",) if name in call} | call["function"] if self.bare_calls else call


def find_traits(render: Render, template: str) -> TemplateTraits:
    """Probe a template for its traits. `render` must apply the template without adapting the conversation."""
    question = say("user", "a")

    def text(traits: TemplateTraits, *messages: Message, with_tool: bool = False) -> str:
        return render_probe(lambda x, flag: render(traits.adapted(x), flag), *messages, with_tool=with_tool)

    def first_to_show(word: str, forms: list[TemplateTraits], *turns: Message, tool: bool = False) -> TemplateTraits:
        return next((x for x in forms if word in text(x, *turns, with_tool=tool)), forms[0])

    traits = TemplateTraits(knows_developer=bool(re.search("[\"']developer[\"']", template)))
    traits = first_to_show(FIRST, [traits, replace(traits, needs_parts=True)], say("user", FIRST))
    systems = text(traits, say("system", FIRST), say("system", SECOND), question)
    traits = replace(traits, has_one_system=FIRST not in systems or SECOND not in systems)
    if "tool" not in template:
        return traits
    traits = first_to_show(TOOL_NAME, [traits, replace(traits, bare_tools=True)], question, tool=True)
    with_tool = "tools" in template
    for is_bare in (False, True):
        forms = [replace(traits, bare_calls=is_bare, arguments=form) for form in ("object", "text")]
        as_object, as_text = (text(x, question, calling(FIRST), with_tool=with_tool) for x in forms)
        if FIRST in as_object and "{'x': " not in as_object:  # Python's notation is no model's way to write a call.
            traits = replace(forms[0], arguments="either" if as_object == as_text else "object")
        elif FIRST in as_text:
            traits = forms[1]
        else:
            continue
        exchange = question, calling("a"), result(FIRST)
        roles = [replace(traits, result_role=role) for role in _RESULT_ROLES]
        traits = first_to_show(FIRST, roles, *exchange, tool=with_tool)
        is_strict = not text(traits, question, calling("a", id="call_of_any_length"), with_tool=with_tool)
        return replace(traits, needs_ids=is_strict or "tool_call_id" in template, short_ids=is_strict)
    return traits


def _with_one_system(messages: list[Message]) -> list[Message]:
    leading = list(takewhile(lambda x: x["role"] in SYSTEM_ROLES and isinstance(x["content"], str), messages))
    if len(leading) < 2:
        return messages
    return [leading[0] | {"content": "\n\n".join(x["content"] for x in leading)}, *messages[len(leading) :]]


def _with_ids(messages: list[Message], short: bool) -> list[Message]:
    """Give each call an id that the template accepts. A result without an id answers the oldest open call."""

    def accepted(id: object) -> object:
        return hashlib.sha256(str(id).encode()).hexdigest()[:9] if short and not _SHORT_ID.fullmatch(str(id)) else id

    changed, waiting = [], list[object]()
    for turn, message in enumerate(messages):
        if "tool_calls" in message:
            numbered = enumerate(message["tool_calls"])
            calls = [call | {"id": accepted(call.get("id") or f"call_{turn}_{index}")} for index, call in numbered]
            message, waiting = message | {"tool_calls": calls}, [call["id"] for call in calls]
        elif message["role"] == "tool" and (id := message.get("tool_call_id") or next(iter(waiting), None)):
            message = message | {"tool_call_id": accepted(id)}
            waiting = [other for other in waiting if other != message["tool_call_id"]]
        changed.append(message)
    return changed


@dataclass(frozen=True)
class ChatFormat:
    """The features of one chat template's output, by which a prompt that has been through it is recognised."""

    start: str  # The tokenizer's first token, if the template writes it.
    openings: tuple[str, ...]  # The strings that its output may begin with.
    reply_header: str  # What lies between a user's words and the answer, without whitespace.
    closing: str  # What follows the last answer.

    @staticmethod
    def of(render: Render, bos_token: str | None) -> "ChatFormat":
        prompt = render_probe(render, say("user", FIRST), to_continue=True)
        history = render_probe(render, say("user", FIRST), say("assistant", SECOND), say("user", "b"), to_continue=True)
        header = after(prompt, FIRST)
        header = re.sub(r"<[^<>]*$", "", header[: shared_start(header, after(history, FIRST))])
        start = bos_token if bos_token and prompt.startswith(bos_token) else ""
        befores = [
            text.partition(FIRST)[0] for text in (prompt, render_probe(render, say("system", FIRST), say("user", "a")))
        ]
        openings = [tag for before in befores for tag in _TAG.findall(before)]
        words = [word for before in befores for word in before.removeprefix(start).split()[:1] if word[0] not in "<["]
        closing = after(render_probe(render, say("user", "a"), say("assistant", FIRST)), FIRST)
        return ChatFormat(start, (*openings, *words), "".join(header.split()), closing)

    def has_written(self, conversation: Conversation) -> bool:
        """Return whether the user's message is a whole prompt in this format. Refuse a prompt in another format."""
        first = next((x for x in conversation.messages if x["role"] == "user"), None)
        text = first["content"].lstrip() if first else ""
        if self.reply_header and text.startswith(self.openings) and self._has_header("".join(text.split())):
            _require_alone(conversation, text)
            return True
        if _ANY_FORMAT.match(text):
            raise RowError(
                f"its prompt begins {text[:30]!r}, so it is already in a chat format, but it is not a prompt that the "
                "model's template writes. Give it as messages, or set model.chat_template=none to use it as it is"
            )
        return False

    def _has_header(self, text: str) -> bool:
        # A header of plain words, such as "Assistant:", may be part of an example that the prompt shows.
        return self.reply_header in text if _TAG.search(self.reply_header) else text.endswith(self.reply_header)


def _require_alone(conversation: Conversation, text: str) -> None:
    """Refuse anything beside a templated prompt, except an answer, and a system message and tools that it contains."""
    turns = [x for x in conversation.messages if x["role"] != "system" or x["content"].strip() not in text]
    tools = [x for x in conversation.tools or () if x.get("function", x).get("name", "") not in text]
    is_plain = not any("tool_calls" in x or "images" in x for x in turns)
    if tools or not is_plain or [x["role"] for x in turns] not in (["user"], ["user", "assistant"]):
        raise RowError(
            "its prompt is already in the model's chat format, so other messages, tools and images cannot be added"
        )
