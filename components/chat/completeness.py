"""A check that a chat template renders every message, tool call, tool result and tool."""

from pawl.components.chat.probes import sentinel
from pawl.components.chat.rendering import Renderer
from pawl.components.errors import RowError
from pawl.components.rows.messages import Conversation, Message
from pawl.components.rows.reasoning import MARKS
from pawl.components.rows.tool_calls import parsed_arguments

# Fields of a message that only some models' templates read.
_MODEL_SPECIFIC_FIELDS = ("tools", "functions", "function_calls", "tool_responses")
_MAX_LAYOUTS = 1024

_Sentinels = dict[str, tuple[int, str]]  # For each sentinel: the index of its message, and what it marks.


class Completeness:
    """A checker that renders conversations with sentinels in them, and remembers the simple layouts that passed."""

    def __init__(self, renderer: Renderer) -> None:
        self._renderer = renderer
        self._passed: set[tuple[object, ...]] = set()

    def require(self, conversation: Conversation, to_continue: bool, first: int = 0, text: str = "") -> None:
        """Refuse the conversation if the template leaves out a tool, or any of the messages from `first` on.

        `text` is their rendering, if known. It saves rendering again where the same sequence of roles passed before.
        """
        messages = conversation.messages
        is_simple = not (conversation.tools or conversation.template_kwargs) and all(len(x) == 2 for x in messages)
        layout = (to_continue, first, *[message["role"] for message in messages])
        if is_simple and layout in self._passed and all(x["content"].strip() in text for x in messages[first:]):
            return
        if self._renderer.is_plain(conversation) or self._renderer.is_templated(conversation):
            return
        self._require_sentinels(conversation, to_continue, first)
        if is_simple and len(self._passed) < _MAX_LAYOUTS and all(x["content"].strip() for x in messages):
            self._passed.add(layout)

    def _require_sentinels(self, conversation: Conversation, to_continue: bool, first: int) -> None:
        template = str(self._renderer.tokenizer.chat_template)
        for turn, message in enumerate(conversation.messages[first:], first):
            for name in _MODEL_SPECIFIC_FIELDS:
                if message.get(name) and name not in template:
                    raise _left_out(f'the "{name}" of message {turn + 1}')
        marked, sentinels = _marked(conversation, first)
        if first and not to_continue:  # Only an answer is checked, and a template may show tools only in a prompt.
            marked = marked._replace(tools=conversation.tools)
            sentinels = {text: (turn, what) for text, (turn, what) in sentinels.items() if turn >= 0}
        text = self._renderer.text(marked, to_continue)
        num_earlier = len(marked.messages) if to_continue else len(marked.messages) - 1
        for missing in (x for x in sentinels if x not in text):
            turn, what = sentinels[missing]
            # A template may shorten an earlier answer, as gpt-oss's drops what was said beside a call.
            is_earlier_answer = 0 <= turn < num_earlier and marked.messages[turn]["role"] == "assistant"
            if not is_earlier_answer or missing not in self._renderer.text(marked.before(turn + 1)):
                raise _left_out(what)


def _marked(conversation: Conversation, first: int) -> tuple[Conversation, _Sentinels]:
    sentinels: _Sentinels = {}

    def mark(turn: int, what: str) -> str:
        sentinels[text := sentinel(10 + len(sentinels))] = turn, what
        return text

    def marked_tool(tool: Message) -> Message:
        if "name" not in tool.get("function", ()):
            return tool
        name = tool["function"]["name"]
        return tool | {"function": tool["function"] | {"name": f"{name}{mark(-1, f'its tool {name!r}')}"}}

    def marked_call(turn: int, index: int, call: Message) -> Message:
        function = call["function"]
        what = f"call {index + 1} ({function['name']}) of message {turn + 1}"
        arguments = {name: mark(turn, what) for name in parsed_arguments(function)}
        name = function["name"] + ("" if arguments else mark(turn, what))
        return call | {"function": function | {"name": name, "arguments": arguments}}

    def marked_message(turn: int, message: Message) -> Message:
        content, calls = message["content"], message.get("tool_calls", ())
        closers = [closer for _, closer in MARKS if closer in content and message["role"] == "assistant"]
        start = max((content.rindex(closer) + len(closer) for closer in closers), default=0)  # After any reasoning.
        if content[start:].strip():
            what = f"{'the text beside the calls of ' if calls else ''}message {turn + 1} ({message['role']})"
            content = content[:start] + mark(turn, what) + content[start:] + mark(turn, what)
        marked_calls = {"tool_calls": [marked_call(turn, *each) for each in enumerate(calls)]} if calls else {}
        return message | {"content": content} | marked_calls

    messages = [x if turn < first else marked_message(turn, x) for turn, x in enumerate(conversation.messages)]
    tools = conversation.tools and list(map(marked_tool, conversation.tools))
    return conversation._replace(messages=messages, tools=tools), sentinels


def _left_out(what: str) -> RowError:
    return RowError(f"the chat template leaves out {what}; see model.chat_template")
