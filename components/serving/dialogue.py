"""A conversation with one loaded model, whose replies come as they are sampled."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from pawl.components.chat.rendering import Renderer
from pawl.components.core.seeds import derive_seed
from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.turns import LimitError, TurnRequest
from pawl.components.errors import InputError, RowError
from pawl.components.rows.messages import Message, say
from pawl.components.serving.api import ServedModel

if TYPE_CHECKING:
    from pawl.components.engines.native.decoding import DecodingEngine

# Why a reply ended: the model stopped, it reached `max_new_tokens`, the context is full, or its reader left.
Ending = Literal["stop", "length", "context", "interrupted"]
_REPLY = "reply"


@dataclass(frozen=True)
class LoadedModel:
    served: ServedModel
    renderer: Renderer
    engine: "DecodingEngine"
    ends: frozenset[int]  # The stop tokens whose text is no part of a reply.


class Dialogue:
    """One model's conversation. `messages` has the turns as they were said, without the run's prompts around them."""

    def __init__(self, model: LoadedModel) -> None:
        self.model, self.name, self.spec = model, model.served.name, model.served.specs[0]
        self.messages: list[Message] = []
        self.ending: Ending = "stop"  # That of the latest reply.
        self._cache: object = None
        self._replies = 0
        # Without their special tokens, the reasoning and the answer of gpt-oss and Gemma 4 would run together.
        self._shows_special_tokens = "<|channel" in str(model.renderer.tokenizer.chat_template)

    def reset(self) -> None:
        self.messages, self._cache = [], None

    def request(self, text: str) -> Request:
        """Return the engine's request for a reply to `text`, or raise `InputError`. The messages do not change."""
        served, limit = self.model.served, self.spec.max_length
        try:
            text.encode()
            if self.model.renderer.shortened(text, limit) != text:  # It is not worth tokenising to its end.
                raise LimitError
            turn = served.prepared(TurnRequest([*self.messages, say("user", text)]))
            seed = derive_seed(self.spec.seed, self._replies)
            return served.chat.engine_request(turn, served.chat.prompt_ids(turn), seed, self.spec, self._cache)
        except LimitError:
            what = "With this message the conversation" if self.messages else "This message"
            raise ContextFullError(f"{what} would outgrow the context of {self.name}, {limit} tokens.") from None
        except UnicodeError:
            raise InputError("The message is not UTF-8 text.") from None
        except RowError as error:
            raise InputError(f"{self.name} cannot be given this conversation: {error}") from None

    def stream(self, text: str) -> Generator[str, None, None]:
        """Yield the reply to `text` in pieces. If it is ended early, `messages` keeps it as far as it got."""
        request, engine = self.request(text), self.model.engine
        ids, completion, shown = list[int](), None, 0
        try:
            engine.submit({_REPLY: request})
            while completion is None:
                completion = engine.step().get(_REPLY)
                ids = completion.token_ids.tolist() if completion else engine.sampled(_REPLY)
                # The next token may complete a character, or take away a space.
                written = self._text(ids) if completion else self._text(ids).rstrip("\ufffd ")
                if piece := written[shown:]:
                    shown = len(written)
                    yield piece
        finally:
            engine.cancel(_REPLY)
            self._record(text, request, ids, completion)

    def _text(self, ids: list[int]) -> str:
        said = ids[:-1] if ids[-1] in self.model.ends else ids
        return self.model.served.chat.decode(said, skip_special_tokens=not self._shows_special_tokens)

    def _record(self, text: str, request: Request, ids: list[int], completion: Completion | None) -> None:
        self.ending = completion.finish_reason if completion else "interrupted"
        if self.ending == "length" and request.max_new_tokens < self.spec.max_new_tokens:
            self.ending = "context"
        if ids:
            completion = completion or Completion(np.array(ids), np.zeros(len(ids)), np.zeros(len(ids)), "length")
            reply = self.model.served.chat.reply(TurnRequest(), request, completion)
            self.messages += [say("user", text), reply.message]
            self._cache, self._replies = completion.cache, self._replies + 1


class ContextFullError(InputError):
    """A conversation has no room for a message and its reply."""
