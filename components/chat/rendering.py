"""Rendering of a conversation as the text and the token ids that the model reads."""

import inspect
import json
import re
from collections.abc import Collection, Mapping
from datetime import date, timedelta
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import jinja2

from pawl.components.chat.answers import AnswerPosition
from pawl.components.chat.probes import ChatFormat, TemplateTraits, find_traits, render_probe
from pawl.components.config.model import ModelSettings
from pawl.components.core.pins import pinned_date
from pawl.components.core.relocation import relocated
from pawl.components.core.text import read_text
from pawl.components.errors import InputError, RowError, brief
from pawl.components.images.inputs import ImageInputs
from pawl.components.images.messages import require_text, text_with_images
from pawl.components.rows.messages import Conversation, Message, say
from pawl.components.rows.reasoning import THINK, marks_of, stated_reasoning

_SHORT_TEXT = 2**16  # Characters. A text up to this long is tokenised whole, even if it cannot fit.
_UNSETTLED_TOKENS = 256  # This many tokens at the end of a truncated text may differ from the whole text's.
_DIRECTIVE = re.compile(r"%[-_0^#]?[A-Za-z]")
_PERCENT = "\ue003"


def apply_template_setting(tokenizer: Any, settings: ModelSettings) -> None:
    """Give the tokenizer the recipe's chat template, so that it is also saved with the trained model."""
    template = settings.chat_template
    if template == "none":
        tokenizer.chat_template = None
    elif template is not None:
        is_inline = "{{" in template or "{%" in template
        tokenizer.chat_template = template if is_inline else read_text(relocated(template) or Path(template))
    require_template_uses(tokenizer, settings.chat_template_kwargs, "model")


def require_template_uses(tokenizer: Any, template_kwargs: Collection[str], section: str) -> None:
    for name in template_kwargs:
        if not uses_name(str(tokenizer.chat_template), name):
            raise InputError("the chat template does not use it", key=f"{section}.chat_template_kwargs.{name}")


class Renderer:
    """A tokenizer with its chat template and arguments. It raises `RowError` for a conversation it cannot render."""

    def __init__(
        self,
        tokenizer: Any,
        template_kwargs: dict[str, Any],
        image_inputs: ImageInputs | None = None,
        today: date | None = None,
    ) -> None:
        """`today` is the date that the template writes. It defaults to the date pinned for the run."""
        self.tokenizer, self.image_inputs, self.today = tokenizer, image_inputs, today or pinned_date()
        self._template_kwargs = template_kwargs
        self._dated: dict[str, str] = {}
        marked, bare = (tokenizer.encode("a", add_special_tokens=flag) for flag in (True, False))
        self._start_tokens: list[int] = marked[: marked.index(bare[0])] if bare else []

    @cached_property
    def uses_date(self) -> bool:
        """Whether the text depends on `today`. It does not where an argument such as `date_string` fixes the date."""
        if "strftime_now" not in self._source:
            return False
        later = Renderer(self.tokenizer, self._template_kwargs, today=self.today + timedelta(days=400))
        probes = product(([say("user", "a")], [say("system", "s"), say("user", "a")]), (False, True))
        render = partial(render_probe, to_continue=True)
        return any(render(self.text, *x, with_tool=y) != render(later.text, *x, with_tool=y) for x, y in probes)

    def is_plain(self, conversation: Conversation) -> bool:
        return conversation.is_text or not self.tokenizer.chat_template

    def is_templated(self, conversation: Conversation) -> bool:
        """Return whether the prompt has been through the template already, and so is used as it is."""
        return not self.is_plain(conversation) and self._format.has_written(conversation)

    def text(self, conversation: Conversation, to_continue: bool = False) -> str:
        """Render a conversation, with each image as all of its tokens. `to_continue` adds the generation prompt."""
        if self.is_plain(conversation):
            return "".join(separator + text for separator, text in self.plain_turns(conversation))
        if not conversation.prefill:
            return self._text(conversation, to_continue)
        if len(conversation.messages) == conversation.given:
            position = self.answer_position(conversation)
            return position.prompt + position.prefill(conversation.prefill)
        return self._text(_with_prefill(conversation), to_continue)

    def answer_position(self, history: Conversation) -> AnswerPosition:
        """Return the position of the assistant's next turn, before any prefill."""
        history = _with_prefill(history)
        return AnswerPosition(self._text, history, self._text(history, True), marks_of(self._source))

    def plain_turns(self, conversation: Conversation, stops: Collection[str] = ()) -> list[tuple[str, str]]:
        """Render without a template: return each turn's separator and text. An answer follows its prompt directly.

        Each answer gets the tokenizer's end token, unless it already ends on one of `stops`.
        """
        self._require_tool_support(conversation, template="")
        if any("images" in message for message in conversation.messages):
            raise RowError("the conversation has images, which need a chat template; see model.chat_template")
        end, turns = self.tokenizer.eos_token or "", []
        for index, turn in enumerate(conversation.messages):
            text = turn["content"]
            if turn["role"] != "assistant":
                turns.append(("\n\n" if index else "", text))
                continue
            if reasoning := stated_reasoning(turn):
                text = THINK.around(reasoning) + text
            is_ended = text.rstrip().endswith(tuple(filter(None, (end, *stops))))
            prefill = conversation.prefill if index == conversation.given else ""
            turns.append((prefill, text.rstrip() if is_ended else text + end))
        return [*turns, (conversation.prefill, "")] if len(turns) == conversation.given else turns

    def leading_ids(self, conversation: Conversation, token_ids: list[int]) -> list[int]:
        """Return the special tokens, such as BOS, to put before the ids of a conversation's text.

        A template writes the special tokens itself. Plain text gets those that the tokenizer puts before it, and none
        of those that it puts after, which would signal that the text is over.
        """
        is_needed = self.is_plain(conversation) and token_ids[: len(self._start_tokens)] != self._start_tokens
        return self._start_tokens if is_needed else []

    def token_ids(self, conversation: Conversation, to_continue: bool = False) -> list[int]:
        token_ids = self.encode(self.text(conversation, to_continue))
        return self.leading_ids(conversation, token_ids) + token_ids

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    def shortened(self, text: str, limit: int) -> str:
        """Return the text or, if it is huge, a prefix that already has more than `limit` tokens.

        A tokenizer takes some 200 bytes of memory for each character.
        """
        size = max(_SHORT_TEXT, 8 * limit)
        while size < len(text) and len(self.encode(text[:size])) <= limit + _UNSETTLED_TOKENS:
            size *= 2
        return text[:size]

    def _text(self, conversation: Conversation, to_continue: bool) -> str:
        if self.image_inputs is None:
            require_text(conversation.messages)
        if self.is_templated(conversation):
            return self._as_written(conversation)
        self._require_tool_support(conversation, self._source)
        if self.image_inputs is None:
            return self._adapted_text(conversation, to_continue)

        def render(messages: list[Message]) -> str:
            return self._adapted_text(conversation._replace(messages=messages), to_continue)

        spell = self.tokenizer.convert_ids_to_tokens
        return text_with_images(conversation.messages, render, self.image_inputs.format, spell)

    def _as_written(self, conversation: Conversation) -> str:
        prompt, *answers = (x["content"] for x in conversation.messages if x["role"] != "system")
        start = "" if prompt.lstrip().startswith(self._format.start) else self._format.start
        return start + prompt + "".join(answer + self._format.closing for answer in answers)

    def _require_tool_support(self, conversation: Conversation, template: str) -> None:
        calls = any("tool_calls" in message for message in conversation.messages)
        for name, is_used in (("tools", conversation.tools), ("tool_calls", calls)):
            if is_used and name not in template:
                raise RowError(
                    f"the conversation has {name}, which the chat template leaves out; see model.chat_template"
                )

    def _adapted_text(self, conversation: Conversation, to_continue: bool) -> str:
        return self._apply_template(self._traits.adapted(conversation), to_continue)

    def _apply_template(self, conversation: Conversation, to_continue: bool) -> str:
        source = self.tokenizer.get_chat_template(None, conversation.tools)
        if source not in self._dated:
            self._dated[source] = with_date(source, self.today, self._template_kwargs)
        template_kwargs = self._template_kwargs | self._row_kwargs(conversation)
        try:
            text = self.tokenizer.apply_chat_template(
                conversation.messages,
                chat_template=self._dated[source],
                tools=conversation.tools,
                tokenize=False,
                add_generation_prompt=to_continue,
                **template_kwargs,
            )
        except (jinja2.TemplateError, TypeError, LookupError, AttributeError, ArithmeticError) as error:
            raise RowError(f"the chat template fails on it ({brief(error)})") from None
        if not text.strip():
            raise RowError("the chat template renders it as nothing; a template reads `messages`")
        return text

    def _row_kwargs(self, conversation: Conversation) -> dict[str, Any]:
        """Return the row's kwargs that the template reads. An unread switch is harmless, but unread text is refused."""
        used = {}
        for name, value in (conversation.template_kwargs or {}).items():
            if name in self._reserved_names:
                raise RowError(f"chat_template_kwargs.{name} is not an argument that a chat template may be given")
            if uses_name(self._source, name):
                used[name] = value
            elif value and (isinstance(value, list | dict) or re.search(r"\s", str(value))):
                raise RowError(f"the chat template leaves out chat_template_kwargs.{name}; see model.chat_template")
        return used

    @cached_property
    def _reserved_names(self) -> set[str]:
        parameters = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return {*parameters, "self", "messages", "conversations"} - {"documents"}

    @cached_property
    def _source(self) -> str:
        return str(self.tokenizer.chat_template or "")

    @cached_property
    def _traits(self) -> TemplateTraits:
        return find_traits(self._apply_template, self._source)

    @cached_property
    def _format(self) -> ChatFormat:
        return ChatFormat.of(self._adapted_text, self.tokenizer.bos_token)


def _with_prefill(conversation: Conversation) -> Conversation:
    """Move the prefill into the answer that it begins, or drop it if that answer is still to come."""
    turn, plain = conversation.given, conversation._replace(prefill="")
    if not conversation.prefill or turn >= len(conversation.messages):
        return plain
    answer = conversation.messages[turn]
    return plain.with_message(turn, answer | {"content": conversation.prefill + answer["content"]})


def uses_name(template: str, name: str) -> bool:
    return bool(re.search(rf"\b{re.escape(name)}\b", template))


def with_date(template: str, today: date, template_kwargs: Mapping[str, Any]) -> str:
    """Return a template whose `strftime_now` formats the start of that day.

    transformers passes a template nothing but JSON values, so a macro has to take the function's place.
    """
    if "strftime_now" not in template:
        return template
    directives = sorted(set(_DIRECTIVE.findall(template + str(template_kwargs))))
    swaps = [("%%", _PERCENT), *((code, today.strftime(code)) for code in directives), (_PERCENT, "%")]
    filters = "".join(f" | replace({_literal(old)}, {_literal(new)})" for old, new in swaps)
    return f"{{% macro strftime_now(format) %}}{{{{ format{filters} }}}}{{% endmacro %}}\n{template}"


def with_defaults(template: str, template_kwargs: Mapping[str, Any], always_passed: set[str]) -> str:
    """Return a template that renders with these arguments unless its caller gives others.

    transformers passes some names whatever the caller does, such as `bos_token`. Those are set unconditionally.
    """
    # transformers' Jinja drops the line break after a block, so these lines add nothing to the text.
    lines = (
        f"{{% set {name} = {_literal(value)} %}}\n"
        if name in always_passed
        else f"{{% if {name} is undefined %}}{{% set {name} = {_literal(value)} %}}{{% endif %}}\n"
        for name, value in template_kwargs.items()
    )
    return "".join(lines) + template


def _literal(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{_literal(name)}: {_literal(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_literal, value)) + "]"
    return "none" if value is None else json.dumps(value, ensure_ascii=False)
