"""The tokens to train on for a conversation.

Each trained answer follows exactly the ids that it would be sampled from, and ends on a token at which the model
stops. Answers share a context for as long as each prompt continues the one before. Where the template rewrites an
earlier turn, a new context begins.
"""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise

import numpy as np

from pawl.components.chat.answers import has_in_order
from pawl.components.chat.completeness import Completeness
from pawl.components.chat.rendering import Renderer
from pawl.components.chat.stop_tokens import find_turn_ends
from pawl.components.errors import RowError
from pawl.components.images.messages import media_of
from pawl.components.rows.messages import Conversation, Message, shared_start
from pawl.components.rows.reasoning import marks_of, split_reasoning, without_reasoning

Span = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Tokens:
    """The token ids of one or more contexts end to end, and which of them are trained on, as in a `Sample`."""

    ids: np.ndarray
    trained: np.ndarray
    media: tuple[str, ...] = ()
    context_starts: tuple[tuple[int, int], ...] = ()
    is_whole: bool = True  # False if it was truncated, or was too long to be worth tokenising to its end.

    @property
    def spans(self) -> list[Span]:
        """The start and the end of each context."""
        return list(pairwise([0, *(start for start, _ in self.context_starts), len(self.ids)]))

    @property
    def length(self) -> int:
        """The number of tokens in the longest context."""
        return max(end - start for start, end in self.spans)

    def cut(self, limit: int) -> "Tokens":
        """Truncate before the first token that is beyond `limit` in its context."""
        for number, (start, end) in enumerate(self.spans):
            if end - start > limit:
                is_useless = number > 0 and not self.trained[start : start + limit].any()
                end, last = (start, number - 1) if is_useless else (start + limit, number)
                media = self.media[: self.context_starts[last][1]] if last < len(self.context_starts) else self.media
                return Tokens(self.ids[:end], self.trained[:end], media, self.context_starts[:last], is_whole=False)
        return self


@dataclass
class _Context:
    text: str = ""
    ids: list[int] = field(default_factory=list)
    trained: list[bool] = field(default_factory=list)
    media: tuple[str, ...] = ()
    end: str = ""  # The text of its last token, after which a tokenizer begins afresh.
    is_canonical: bool = True  # Whether `ids` is how `text` tokenises, as it must be for another prompt to follow.
    is_whole: bool = True

    def leads_to(self, text: str) -> bool:
        return self.is_canonical and text.startswith(self.text)


class Supervisor:
    """An encoder that marks a conversation's tokens to train on. Text beyond `limit` tokens may be left out."""

    def __init__(self, renderer: Renderer, stop_token_ids: Iterable[int], limit: int) -> None:
        self._renderer, self._tokenizer, self._limit = renderer, renderer.tokenizer, limit
        self._completeness = Completeness(renderer)
        self._ends = find_turn_ends(renderer, stop_token_ids)
        self._stops = sorted(filter(None, self._ends.stops.values()), key=len, reverse=True)
        self._stop = re.compile("|".join(map(re.escape, self._stops)) or "(?!)")

    def prompt(self, conversation: Conversation) -> Tokens:
        """Return the tokens to sample from."""
        text = self._renderer.text(conversation, to_continue=True)
        self._completeness.require(conversation, True, text=text)
        return self._untrained(conversation, text)

    def answers(self, conversation: Conversation, turns: Sequence[int]) -> Tokens:
        """Return the tokens of a conversation, with the answers at the indices `turns` marked as trained."""
        if self._renderer.is_plain(conversation):
            return self._plain(conversation, turns)
        conversation = self._without_written_ends(conversation)
        contexts, checked, tail = [_Context()], 0, ""
        for turn in turns:
            prompt, answer, tail = self._exchange(conversation, turn, checked)
            if not contexts[-1].leads_to(prompt):
                contexts.append(_Context())
            self._extend(contexts[-1], prompt, answer)
            contexts[-1].media, checked = media_of(conversation.messages[:turn]), turn + 1
            if len(contexts[-1].ids) > self._limit:
                break
        last = contexts[-1]
        if checked == len(conversation.messages):
            last.ids += self._continuation(last, tail)
        elif last.is_whole and (text := self._renderer.text(conversation)).startswith(last.text):
            last.ids += self._continuation(last, text[len(last.text) :])
            last.media = media_of(conversation.messages)
        else:
            last.is_whole &= checked > turns[-1]
        return _joined(contexts)

    def scored(self, conversation: Conversation) -> Tokens:
        """Return the template's rendering of the whole conversation, which is what a reward model always receives."""
        turn = conversation.answers()[-1]
        if self._renderer.is_plain(conversation):
            return self._plain(conversation, conversation.answers())
        conversation = self._without_written_ends(conversation)
        reasoning, content = split_reasoning(message := conversation.messages[turn])
        inline = marks_of(str(self._tokenizer.chat_template)).around(reasoning) + content
        bare = without_reasoning(message, content)
        for form in (message, bare | {"reasoning_content": reasoning}, bare | {"content": inline}):
            text = self._renderer.text(whole := conversation.with_message(turn, form))
            if not reasoning or has_in_order(text, reasoning, content):
                break
        else:
            raise RowError("the chat template leaves out the reasoning of an answer; see model.chat_template")
        self._completeness.require(whole, False, text=text)
        tokens = self._untrained(whole, text)
        prompt = self._renderer.text(conversation.before(conversation.answers()[0]), to_continue=True)
        start = shared_start(self._untrained(whole, prompt).ids.tolist(), tokens.ids.tolist())
        return replace(tokens, trained=np.arange(len(tokens.ids)) >= max(start, 1))

    def _untrained(self, conversation: Conversation, text: str) -> Tokens:
        ids = self._renderer.encode(start := self._renderer.shortened(text, self._limit))
        ids = self._renderer.leading_ids(conversation, ids) + ids
        media = media_of(conversation.messages)
        return Tokens(np.array(ids, dtype=np.int32), np.zeros(len(ids), dtype=bool), media, (), len(start) == len(text))

    def _exchange(self, conversation: Conversation, turn: int, checked: int) -> tuple[str, str, str]:
        """Return the turn's prompt, its answer up to the stop token, and what the template writes after that."""
        history, message = conversation.before(turn), conversation.messages[turn]
        position = self._renderer.answer_position(history)
        if checked < turn:
            self._completeness.require(position.history, True, checked, position.prompt)
        if conversation.prefill and turn == conversation.given:
            prompt, text = position.prompt + position.prefill(conversation.prefill), position.rest(message)
        else:
            prompt, text = position.prompt, position.answer(message)
        shown = without_reasoning(message, split_reasoning(message)[1])
        self._completeness.require(position.history.with_message(turn, shown), False, turn, text)
        return prompt, *self._ended(text, message)

    def _ended(self, text: str, message: Message) -> tuple[str, str]:
        """Split the text after the token that ends the turn, which is added if the template writes none."""
        quoted = self._stop.findall(
            message["content"] if len(message) == 2 else json.dumps(message, ensure_ascii=False)
        )
        found = list(self._stop.finditer(text))
        if len(found) > len(quoted):
            end = found[len(quoted)]
            if self._stop.search(rest := text[end.end() :]) and has_in_order(rest, message["content"] or "\0"):
                raise RowError(f"the chat template writes {end[0]} within an answer, and the model stops there")
            return text[: end.end()], rest
        if suffix := self._ends.after_call if "tool_calls" in message else self._ends.after_answer:
            return text + suffix, ""
        if not self._stops:
            raise RowError("an answer cannot end, as the model has no end-of-sequence token; see model.tokenizer")
        end_token = self._tokenizer.eos_token
        return text.rstrip() + (end_token if end_token in self._stops else self._stops[0]), ""

    def _without_written_ends(self, conversation: Conversation) -> Conversation:
        """Take the end token off each answer that was stored with it, since the template writes another."""
        for turn, message in enumerate(conversation.messages):
            text = message["content"]
            while message["role"] == "assistant" and (stop := self._final_stop(text)):
                text = text.rstrip().removesuffix(stop)
                conversation = conversation.with_message(turn, message | {"content": text})
        return conversation

    def _final_stop(self, text: str) -> str:
        return next(filter(text.rstrip().endswith, self._stops), "")

    def _extend(self, context: _Context, prompt: str, answer: str) -> None:
        gap = prompt[len(context.text) :]
        given = self._continuation(context, gap)
        both = self._continuation(context, gap + answer)
        if context.is_whole and both[: len(given)] != given:  # A token would lie across the end of the prompt.
            both, context.is_canonical = given + self._answer_ids(given, answer, both), False
        context.ids += both
        context.trained += [False] * len(given) + [True] * (len(both) - len(given))
        context.text, context.end = prompt + answer, self._final_stop(answer)
        if context.is_whole and both[-1] not in self._ends.stops:
            raise RowError(f"the tokenizer does not read the {context.end!r} that ends an answer as its stop token")

    def _continuation(self, context: _Context, text: str) -> list[int]:
        start = self._renderer.shortened(text, self._limit)
        context.is_whole &= len(start) == len(text)
        return self._renderer.encode(context.end + start)[bool(context.end) :] if start else []

    def _answer_ids(self, given: list[int], answer: str, together: list[int]) -> list[int]:
        """Tokenise an answer apart from its prompt. Some tokenizers prepend a space, but not after a newline."""
        encode, decode = self._renderer.encode, self._tokenizer.decode
        for before in ("", "\n", "0"):
            ids = encode(before + answer)[len(encode(before)) :]
            if decode(given + ids) == decode(together):
                return ids
        raise RowError("the tokenizer cannot spell an answer after the ids of its prompt")

    def _plain(self, conversation: Conversation, turns: Sequence[int]) -> Tokens:
        """Tokenise a conversation without a template, in one piece, as a base model saw text in pre-training."""
        pieces = self._renderer.plain_turns(conversation, self._stops)
        text = "".join(before + own for before, own in pieces)
        ids, tokens_of = self._tokenised(start := self._renderer.shortened(text, self._limit))
        leading_ids = self._renderer.leading_ids(conversation, ids)
        trained = np.zeros(len(leading_ids) + len(ids), dtype=bool)
        ends = list(accumulate(len(before) + len(own) for before, own in pieces))
        for first, end in (tokens_of((ends[turn] - len(pieces[turn][1]), ends[turn])) for turn in turns):
            trained[len(leading_ids) + first : len(leading_ids) + end] = True
        trained[:1] = False  # Nothing predicts the first token.
        return Tokens(np.array(leading_ids + ids, dtype=np.int32), trained, is_whole=len(start) == len(text))

    def _tokenised(self, text: str) -> tuple[list[int], Callable[[Span], Span]]:
        """Return the ids, and a map from character spans to token spans that includes tokens across an edge."""
        encode = self._renderer.encode
        if not self._tokenizer.is_fast:  # It gives no offsets.
            ids = encode(text)
            return ids, lambda span: (shared_start(encode(text[: span[0]]), ids), len(encode(text[: span[1]])))
        encoded = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        begins, ends = np.array(encoded["offset_mapping"]).reshape(-1, 2).T
        begins = np.minimum(begins, ends - 1)  # Some tokenizers report a space as an empty span at its end.
        return encoded["input_ids"], lambda span: (int((ends <= span[0]).sum()), int((begins < span[1]).sum()))


def _joined(contexts: Sequence[_Context]) -> Tokens:
    ids = np.array([id for context in contexts for id in context.ids], dtype=np.int32)
    trained = np.zeros(len(ids), dtype=bool)
    starts = list(accumulate((len(context.ids) for context in contexts), initial=0))[:-1]
    for start, context in zip(starts, contexts, strict=True):
        flags = context.trained[: len(context.ids)]
        trained[start + 1 : start + len(flags)] = flags[1:]  # Nothing predicts the first token.
    media = tuple(image for context in contexts for image in context.media)
    first_images = accumulate((len(context.media) for context in contexts), initial=0)
    return Tokens(ids, trained, media, tuple(zip(starts, first_images, strict=False))[1:], contexts[-1].is_whole)
