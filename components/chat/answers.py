"""The text that a model would have to sample after a prompt to give an answer.

The text is taken from a rendering in which the answer is the last turn, since many templates rewrite the earlier ones.
"""

import re
from dataclasses import dataclass
from difflib import SequenceMatcher

from pawl.components.chat.probes import FIRST, SECOND, Render, after, sentinel
from pawl.components.errors import RowError
from pawl.components.rows.messages import Conversation, Message, say, shared_start
from pawl.components.rows.reasoning import MARKS, Marks, is_thinking, split_reasoning, without_reasoning

_LEXEMES = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)
_SENTINEL = sentinel(2)
_LEFT_OUT = "the chat template leaves out an assistant's turn; see model.chat_template"


@dataclass(frozen=True)
class AnswerPosition:
    """The point in a conversation where the assistant is about to answer."""

    render: Render
    history: Conversation
    prompt: str  # The text of the history, as the model is given it for sampling.
    marks: Marks  # The tags to put around reasoning that the template would leave out.

    def answer(self, message: Message) -> str:
        """Return the text that follows the prompt if this message answers it. It may run past the end of the turn."""
        reasoning, content = split_reasoning(message)
        if reasoning and self.prompt.rstrip().endswith(tuple(marks.closer for marks in MARKS)):
            raise RowError(
                "an answer has reasoning, but the chat template's prompt turns reasoning off. Turn it on in "
                "model.chat_template_kwargs, as with {enable_thinking: true}, or take it out of the row"
            )
        text = self._with_reasoning(message, reasoning, content) if reasoning else self._rendered(message)
        return self._fit_open_reasoning(text)

    def prefill(self, start: str) -> str:
        """Return what follows the prompt if the answer begins with these words."""
        if is_thinking(start):
            return self._fit_open_reasoning(start)
        text, is_shown, _ = self.answer(say("assistant", start + _SENTINEL)).partition(_SENTINEL)
        if not is_shown:
            raise RowError(_LEFT_OUT)
        return text

    def rest(self, message: Message) -> str:
        """Return what follows a prefill if the answer goes on with this message."""
        if without_reasoning(message, message["content"]) != message:
            raise RowError("an answer has reasoning in a field of its own, which cannot follow the prompt's prefill")
        return message["content"] + after(self._rendered(message | {"content": _SENTINEL}), _SENTINEL)

    def _with_reasoning(self, message: Message, reasoning: str, content: str) -> str:
        """Render an answer with its reasoning where the template puts it or, if it has no place, before the content."""
        written = self._rendered(message)
        is_kept = has_in_order(written, reasoning, content)
        if is_kept and not message["content"].lstrip().startswith(tuple(marks.opener for marks in MARKS)):
            return written
        # A template such as gpt-oss's would treat reasoning tags in the content as words of the final answer.
        in_place = self._rendered(without_reasoning(message, content) | {"reasoning_content": reasoning})
        if has_in_order(in_place, reasoning, content) and not (is_kept and has_in_order(in_place, written)):
            return in_place
        if is_kept:
            return written
        text = self._rendered(without_reasoning(message, content and _SENTINEL + content))
        if content and _SENTINEL not in text:
            raise RowError(_LEFT_OUT)
        head, _, body = text.partition(_SENTINEL) if content else ("", "", text)
        before, closer, rest = (head + body).partition(self.marks.closer)
        if closer and before.strip() in ("", self.marks.opener):  # The template wrote an empty thought.
            return f"{before.rstrip()}{reasoning}{closer}{rest}"
        return head + self.marks.around(reasoning) + body

    def _fit_open_reasoning(self, text: str) -> str:
        """Adjust an answer to a prompt that opens the reasoning: the answer must close it, and not open it again."""
        for opener, closer in MARKS:
            if self.prompt.rstrip().endswith(opener):
                if text.lstrip().startswith(opener):
                    return text.lstrip().removeprefix(opener).removeprefix(self.prompt.rpartition(opener)[2])
                return text if closer in text else f"\n{closer}\n\n{text.lstrip()}"
        return text

    def _rendered(self, message: Message) -> str:
        turn = len(self.history.messages)
        text = self.render(self.history.with_message(turn, message), False)
        if text.startswith(self.prompt):
            return text[len(self.prompt) :]
        # The template rewrites the history once it is answered, so compare only what follows its last message.
        previous = self.history.messages[-1]
        history = self.history.with_message(turn - 1, previous | {"content": previous["content"] + FIRST})
        prompt = self.render(history, True)
        rest, blank = (self.render(history.with_message(turn, x), False) for x in (message, say("assistant", SECOND)))
        if not all(FIRST in each for each in (prompt, rest, blank)):
            raise RowError("the chat template does not show where an assistant's turn begins")
        rest, lead = rest.rpartition(FIRST)[2], after(blank, FIRST)
        return rest[min(_covered_length(after(prompt, FIRST), lead), shared_start(lead, rest)) :]


def has_in_order(text: str, *parts: str) -> bool:
    """Return whether the text contains the parts in this order, ignoring whitespace."""
    rest = "".join(text.split())
    for part in filter(None, ("".join(part.split()) for part in parts)):
        _, is_found, rest = rest.partition(part)
        if not is_found:
            return False
    return True


def _covered_length(header: str, lead: str) -> int:
    """Return how many characters of `lead`, the text before a finished answer, the prompt's `header` replaces."""
    lexemes = _LEXEMES.findall(lead)
    blocks = SequenceMatcher(None, _LEXEMES.findall(header), lexemes, autojunk=False).get_matching_blocks()
    ends = (b + size for a, b, size in blocks if a == b == 0 or "".join(lexemes[b : b + size]).strip())
    return len("".join(lexemes[: max(ends, default=0)]))
