"""From a conversation to the text and the token ids that the model reads."""

import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jinja2

from pawl.components.data.messages import Conversation, Message, say
from pawl.components.data.text import read_text
from pawl.components.errors import InputError, brief
from pawl.components.images.messages import require_text
from pawl.components.images.rendering import text_with_images
from pawl.components.images.sight import Sight
from pawl.components.recipe.schema import ModelSettings
from pawl.components.relocation import relocated


def apply_template_setting(tokenizer: Any, settings: ModelSettings) -> None:
    """Give the tokenizer the recipe's chat template, so that it is also saved with the trained model."""
    template = settings.chat_template
    if template == "none":
        tokenizer.chat_template = None
    elif template is not None:
        is_inline = "{{" in template or "{%" in template
        tokenizer.chat_template = template if is_inline else read_text(relocated(template) or Path(template))
    for name in settings.chat_template_kwargs:
        if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
            raise InputError(f"model.chat_template_kwargs.{name}: the chat template does not use it")


class Renderer:
    """Faults are `ValueError`s."""

    def __init__(self, tokenizer: Any, template_kwargs: dict[str, Any], sight: Sight | None = None) -> None:
        self.tokenizer, self.sight = tokenizer, sight
        self._template_kwargs = template_kwargs
        marked, bare = (tokenizer.encode("a", add_special_tokens=flag) for flag in (True, False))
        self._opening: list[int] = marked[: marked.index(bare[0])] if bare else []

    def is_plain(self, conversation: Conversation) -> bool:
        return conversation.is_text or not self.tokenizer.chat_template

    def text(self, conversation: Conversation, to_continue: bool = False) -> str:
        """With `to_continue`, it ends where the assistant's next turn begins. An image is all of its tokens."""
        is_plain = self.is_plain(conversation)
        calls = any("tool_calls" in message for message in conversation.messages)
        for name, is_used in (("tools", conversation.tools), ("tool_calls", calls)):
            if is_used and (is_plain or name not in str(self.tokenizer.chat_template)):
                raise ValueError(f"it has {name}, which the model's chat template leaves out; see model.chat_template")
        if self.sight is None:
            require_text(conversation.messages)
        if is_plain:
            if any("images" in message for message in conversation.messages):
                raise ValueError("it has images, which need a chat template; see model.chat_template")
            return "".join(before + own for before, own in self.plain_turns(conversation))
        render = partial(self._apply_template, tools=conversation.tools, to_continue=to_continue)
        if self.sight is None:
            return render(conversation.messages)
        placeholder = self.tokenizer.convert_ids_to_tokens(self.sight.format.token_id)
        return text_with_images(conversation.messages, render, self.sight.format, placeholder, self._needs_parts)

    @cached_property
    def _needs_parts(self) -> bool:
        """Whether the template takes a message's content only as a list of parts."""
        try:
            return "plain words" not in self._apply_template([say("user", "plain words")])
        except ValueError:
            return True

    def _apply_template(
        self, messages: list[Message], tools: list[Any] | None = None, to_continue: bool = False
    ) -> str:
        try:
            text = self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                tokenize=False,
                add_generation_prompt=to_continue,
                **self._template_kwargs,
            )
        except (jinja2.TemplateError, TypeError, LookupError) as error:
            raise ValueError(f"the chat template fails on it ({brief(error)})") from None
        if not text.strip():
            raise ValueError("the chat template renders it as nothing; a template reads `messages`")
        return text

    def plain_turns(self, conversation: Conversation) -> list[tuple[str, str]]:
        """Without a template: what parts each turn from the one before, and its text. An answer just carries on."""
        end = self.tokenizer.eos_token or ""
        return [
            ("", turn["content"].removesuffix(end) + end)
            if turn["role"] == "assistant"
            else ("\n\n" if index else "", turn["content"])
            for index, turn in enumerate(conversation.messages)
        ]

    def opening(self, conversation: Conversation, token_ids: list[int]) -> list[int]:
        """What goes before the ids of the conversation's text.

        A template writes its own special tokens. Plain text gets those that the tokenizer puts before it, and none
        of those that it puts after, which would tell the model that the text is over.
        """
        is_needed = self.is_plain(conversation) and token_ids[: len(self._opening)] != self._opening
        return self._opening if is_needed else []

    def token_ids(self, conversation: Conversation, to_continue: bool = False) -> list[int]:
        token_ids = self.encode(self.text(conversation, to_continue))
        return self.opening(conversation, token_ids) + token_ids

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)
