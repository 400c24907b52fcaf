"""An assistant's reasoning, which a message holds in a separate field or between tags in its content."""

from typing import Any, NamedTuple

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")


class Marks(NamedTuple):
    opener: str
    closer: str

    def around(self, reasoning: str) -> str:
        return f"{self.opener}\n{reasoning}\n{self.closer}" + ("\n\n" if self is THINK else "")


THINK = Marks("<think>", "</think>")
MARKS = (THINK, Marks("[THINK]", "[/THINK]"), Marks("<|channel>thought", "<channel|>"))


def marks_of(template: str) -> Marks:
    """Return the reasoning tags that a chat template uses, or `<think>` if it has none."""
    return next((marks for marks in MARKS if marks.closer in template), THINK)


def stated_reasoning(message: dict[str, Any]) -> str:
    """Return the reasoning that a message holds in a separate field, or an empty string."""
    return next((text.strip() for name in REASONING_FIELDS if isinstance(text := message.get(name), str)), "")


def split_reasoning(message: dict[str, Any]) -> tuple[str, str]:
    """Return the message's reasoning and the rest of its content. The opening tag may be in the prompt."""
    content = message["content"]
    if reasoning := stated_reasoning(message):
        return reasoning, content
    for opener, closer in MARKS:
        before, is_closed, after = content.partition(closer)
        if is_closed:
            return before.strip().removeprefix(opener).strip(), after.lstrip()
    return "", content


def without_reasoning(message: dict[str, Any], content: str) -> dict[str, Any]:
    return {name: value for name, value in message.items() if name not in REASONING_FIELDS} | {"content": content}


def is_thinking(text: str) -> bool:
    """Return whether the text begins with reasoning that it never closes."""
    return any(text.lstrip().startswith(opener) and closer not in text for opener, closer in MARKS)
