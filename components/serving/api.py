"""What each route does. An episode's routes are the same as the open ones, under its own secret."""

import asyncio
import secrets
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from pawl.components.episodes.chat import Chat
from pawl.components.episodes.exchange import Ask, Reply
from pawl.components.rollout import RolloutSpec
from pawl.components.seeds import derive_seed
from pawl.components.serving.inbox import Call, Inbox, Order
from pawl.components.serving.requests import MAX_CHOICES, Body, count, matching_spec, read_ask, sampled_prefix
from pawl.components.serving.responses import Json, completion_body


class Api:
    """Raises `ValueError` for a bad request, `LimitError`, and `LookupError` for an episode that is not there."""

    def __init__(self, model: str, chat: Chat, specs: Sequence[RolloutSpec], inbox: Inbox, conversations: int) -> None:
        self._model, self._chat, self._specs, self._inbox = model, chat, specs, inbox
        self._caches: OrderedDict[tuple[int, ...], object] = OrderedDict()  # Of the latest open conversations.
        self._conversations = conversations

    def models(self) -> Json:
        model = {"id": self._model, "object": "model", "created": 0, "owned_by": "pawl"}
        return {"object": "list", "data": [model | {"max_model_len": self._specs[0].max_length}]}

    def drop_caches(self) -> None:
        """For any thread."""
        self._caches = OrderedDict()

    def tokenize(self, body: Body) -> Json:
        tokens, _ = self._prompt(body, self._chat.checked(read_ask(body, is_chat="messages" in body)))
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._specs[0].max_length}

    async def complete(self, body: Body, is_chat: bool, secret: str | None) -> Json:
        ask, choices = read_ask(body, is_chat), range(count(body, "n", MAX_CHOICES) or 1)
        if secret is None:
            replies = await asyncio.gather(*(self._sample(body, self._chat.checked(ask), index) for index in choices))
        else:
            replies = await asyncio.gather(*(self._take_turn(secret, ask) for _ in choices))
        return completion_body(body, replies, self._model, self._chat.decode, is_chat)

    async def _take_turn(self, secret: str, ask: Ask) -> Reply:
        future, answer = _promise()
        self._inbox.put(Call(secret, ask, answer, lambda: not future.cancelled()))
        return await future

    async def _sample(self, body: Body, ask: Ask, index: int) -> Reply:
        spec, (prompt_ids, sampled) = matching_spec(body, self._specs), self._prompt(body, ask)
        seed = secrets.randbits(63) if body.get("seed") is None else derive_seed(0, repr(body["seed"]), index)
        spec = replace(spec, max_new_tokens=ask.max_tokens or spec.max_new_tokens)
        request = self._chat.request(ask, prompt_ids, seed, spec, self._caches.pop(sampled, None))
        future, answer = _promise()
        self._inbox.put(Order(request, answer, lambda: not future.cancelled()))
        completion = await future
        if completion.cache and body.get("return_tokens_as_token_ids"):  # Otherwise the ids will not come back.
            caches = self._caches
            caches[*prompt_ids, *completion.token_ids.tolist()] = completion.cache
            while len(caches) > self._conversations:
                caches.popitem(last=False)
        return self._chat.reply(ask, request, completion)

    def _prompt(self, body: Body, ask: Ask) -> tuple[list[int], tuple[int, ...]]:
        """Its ids, and those at its start that the client gave."""
        sampled, covered = sampled_prefix(body, ask.messages) if ask.messages else ([], 0)
        if covered:
            self._chat.require_ids(sampled, "the prefix")
        return self._chat.prompt_ids(ask, sampled, covered), tuple(sampled)


def _promise() -> tuple[asyncio.Future[Any], Callable[[Any], None]]:
    """A future of this loop, and the function by which another thread settles it."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def settle(result: Any) -> None:
        if not future.done():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    def answer(result: Any) -> None:
        loop.call_soon_threadsafe(settle, result)

    return future, answer
