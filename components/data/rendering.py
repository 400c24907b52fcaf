"""From a conversation to the token ids that the model continues."""

import re
from pathlib import Path
from typing import Any

import jinja2

from pawl.components.data.columns import Message
from pawl.components.data.text import read_text
from pawl.components.errors import InputError, brief
from pawl.components.recipe.data import DataSettings
from pawl.components.recipe.schema import ModelSettings


def apply_template_setting(tokenizer: Any, settings: ModelSettings) -> None:
    """Give the tokenizer the recipe's chat template, so that it is also saved with the trained model."""
    template = settings.chat_template
    if template == "none":
        tokenizer.chat_template = None
    elif template is not None:
        is_inline = "{{" in template or "{%" in template
        tokenizer.chat_template = template if is_inline else read_text(Path(template))
    for name in settings.chat_template_kwargs:
        if not re.search(rf"\b{re.escape(name)}\b", str(tokenizer.chat_template)):
            raise InputError(f"model.chat_template_kwargs.{name}: the chat template does not use it")


class Renderer:
    def __init__(self, tokenizer: Any, data: DataSettings, template_kwargs: dict[str, Any]) -> None:
        self.tokenizer = tokenizer
        self._data = data
        self._template_kwargs = template_kwargs
        # A template writes its own special tokens. Plain text gets those that the tokenizer puts before it, and
        # none of those that it puts after, which would tell the model that the text is over.
        self._opening: list[int] = []
        if not tokenizer.chat_template:
            marked, bare = (tokenizer.encode("a", add_special_tokens=flag) for flag in (True, False))
            self._opening = marked[: marked.index(bare[0])] if bare else []

    def text(self, messages: list[Message]) -> str:
        messages = list(messages)
        if self._data.prompt_template is not None:
            last = max(index for index, message in enumerate(messages) if message["role"] == "user")
            content = self._data.prompt_template.replace("{prompt}", messages[last]["content"])
            messages[last] = messages[last] | {"content": content}
        if self._data.system_prompt is not None and messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": self._data.system_prompt})
        if not self.tokenizer.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        try:
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self._template_kwargs
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template fails on it ({brief(error)})") from None

    def encode(self, text: str) -> tuple[int, ...]:
        return (*self._opening, *self.tokenizer.encode(text, add_special_tokens=False, verbose=False))
