"""Which tokens of a rendered conversation are the assistant's: what it would have sampled, up to its end of turn.

A template is any program, so it is asked and not parsed: the conversation is rendered again with one turn changed,
and the place where the two texts differ is that turn. This also holds where a template rewrites earlier turns.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from pawl.components.data.messages import Conversation, Message, say, shared_start
from pawl.components.data.rendering import Renderer

_MARK = "\ue000\ue001"  # Private-use characters, which no filter of a template changes.
Span = tuple[int, int]


class Tokens(NamedTuple):
    ids: np.ndarray
    trained: np.ndarray


class Supervisor:
    def __init__(self, renderer: Renderer, stop_token_ids: Iterable[int]) -> None:
        self._renderer = renderer
        self._tokenizer = renderer.tokenizer
        self._stops = [text for id in stop_token_ids if (text := self._tokenizer.decode([id]))]

    def tokens(self, conversation: Conversation, turns: Sequence[int], limit: int) -> Tokens:
        """The whole conversation, tokenised in one piece, with these turns marked, at least up to `limit` tokens."""
        text = self._renderer.text(conversation)
        ids, tokens_of = self._tokenised(text)
        opening = self._renderer.opening(conversation, ids)
        trained = np.zeros(len(opening) + len(ids), dtype=bool)
        for first, end in map(tokens_of, self._spans(conversation, turns, text)):
            trained[len(opening) + first : len(opening) + end] = True
            if end > limit:  # Each turn costs a rendering of them all.
                break
        trained[:1] = False  # Nothing predicts the first token.
        return Tokens(np.array(opening + ids, dtype=np.int32), trained)

    def _tokenised(self, text: str) -> tuple[list[int], Callable[[Span], Span]]:
        """The ids, and the way from characters to tokens. A token that lies across a span's edge belongs to it."""
        encode = self._renderer.encode
        if not self._tokenizer.is_fast:  # It gives no offsets.
            ids = encode(text)
            return ids, lambda span: (shared_start(encode(text[: span[0]]), ids), len(encode(text[: span[1]])))
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        begins, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        begins = np.minimum(begins, ends - 1)  # Some tokenizers report a space as an empty span at its end.
        return encoded["input_ids"], lambda span: (int((ends <= span[0]).sum()), int((begins < span[1]).sum()))

    def _spans(self, conversation: Conversation, turns: Sequence[int], text: str) -> Iterator[Span]:
        if not self._renderer.is_plain(conversation):
            return (self._span(conversation, turn, text) for turn in turns)
        pieces = self._renderer.plain_turns(conversation)
        ends = np.cumsum([len(before) + len(own) for before, own in pieces]).tolist()
        return ((ends[turn] - len(pieces[turn][1]), ends[turn]) for turn in turns)

    def _span(self, conversation: Conversation, turn: int, text: str) -> Span:
        changed = self._render_with(conversation, turn, _changed_at_the_end(conversation.messages[turn]))
        if changed == text:
            raise ValueError("the chat template leaves out an assistant's turn")
        start = self._start(conversation, turn, text)
        body_end = max(start, len(text) - shared_start(text[::-1], changed[::-1]))
        return start, self._end(conversation, turn, text, body_end)

    def _start(self, conversation: Conversation, turn: int, text: str) -> int:
        """Where the prompt for this turn ends, as far as the whole conversation has that prompt."""
        earlier = conversation._replace(messages=conversation.messages[:turn])
        prompt = self._renderer.text(earlier, to_continue=True)
        if text.startswith(prompt):
            return len(prompt)
        # The two differ somewhere, so compare only what follows the turn before.
        previous = _marked(conversation.messages[turn - 1], "{}" + _MARK)
        _, is_shown, header = self._render_with(earlier, turn - 1, previous, to_continue=True).rpartition(_MARK)
        rest = self._render_with(conversation, turn - 1, previous).rpartition(_MARK)[2]
        if not is_shown or not text.endswith(rest):
            raise ValueError("the chat template does not show where an assistant's turn begins")
        # An answer may begin like the part of the prompt that is not there.
        blank = self._render_with(conversation, turn, conversation.messages[turn] | {"content": _MARK})
        latest = blank.index(_MARK) if _MARK in blank else len(text)
        return min(len(text) - len(rest) + shared_start(header, rest), latest)

    def _end(self, conversation: Conversation, turn: int, text: str, body_end: int) -> int:
        closing, enders = self._closing
        found = enders.search(text, body_end)
        if found and not text[body_end : found.start()].strip():
            return found.end()
        limit = len(text)
        if turn + 1 < len(conversation.messages):
            following = _marked(conversation.messages[turn + 1], _MARK + "{}")
            limit = shared_start(text, self._render_with(conversation, turn + 1, following))
        if found and found.end() <= limit:
            return found.end()
        if "tool_calls" in conversation.messages[turn]:  # Its result may follow within the same turn.
            so_far = self._renderer.text(conversation._replace(messages=conversation.messages[: turn + 1]))
            return max(body_end, min(shared_start(text, so_far), limit))
        return limit if limit == len(text) else body_end + shared_start(closing, text[body_end:limit])

    @cached_property
    def _closing(self) -> tuple[str, re.Pattern[str]]:
        """What the template writes after every answer, and a pattern for the tokens that end a turn."""
        turns = [say("user", "a"), say("assistant", _MARK), say("user", "b"), say("assistant", "c")]
        last, middle = (self._renderer.text(Conversation(turns[:n])).rpartition(_MARK)[2] for n in (2, 4))
        closing = last[: shared_start(last, middle)]
        enders = list(self._stops)
        if not any(stop in closing for stop in enders):  # As when a base model is given a chat template.
            written = [token for token in self._tokenizer.get_added_vocab() if token.strip() and token in closing]
            enders += sorted(written, key=closing.rindex)[-1:]
        return closing, re.compile("|".join(map(re.escape, enders)) or "(?!)")

    def _render_with(self, conversation: Conversation, turn: int, message: Message, to_continue: bool = False) -> str:
        messages = [*conversation.messages[:turn], message, *conversation.messages[turn + 1 :]]
        return self._renderer.text(conversation._replace(messages=messages), to_continue)


def _marked(message: Message, pattern: str) -> Message:
    return message | {"content": pattern.format(message["content"])}


def _changed_at_the_end(message: Message) -> Message:
    if "tool_calls" not in message:
        return _marked(message, "{}" + _MARK)
    *earlier, call = message["tool_calls"]
    function = call.get("function", call)
    arguments = {_MARK: _MARK}
    function = function | {
        "arguments": json.dumps(arguments) if isinstance(function.get("arguments"), str) else arguments
    }
    changed = message | {"tool_calls": [*earlier, call | {"function": function} if "function" in call else function]}
    return _marked(changed, "{}" + _MARK) if message["content"] else changed  # Some templates refuse both at once.
