"""The handlers of the endpoint's routes, and the inbox in which they leave requests for the engine's thread.

An episode has the same routes as outside clients, under a secret path.
"""

import asyncio
import contextlib
import secrets
import socket
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pawl.components.config.data import RowSettings
from pawl.components.core.seeds import derive_seed
from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.chat import Chat
from pawl.components.episodes.turns import EPISODE_FIELD, TurnRequest, TurnResponse
from pawl.components.errors import RowError
from pawl.components.records import RolloutSpec
from pawl.components.rows.messages import Conversation
from pawl.components.rows.shapes import framed
from pawl.components.serving.requests import (
    Body,
    Choices,
    matching_spec,
    read_turn_request,
    require_banned,
    sampled_prefix,
)
from pawl.components.serving.responses import Json, completion_body


@dataclass(frozen=True)
class ServedModel:
    """A model's name, and the way in which it is prompted and sampled."""

    name: str
    chat: Chat
    specs: Sequence[RolloutSpec]  # The first applies to a request that states no sampling settings.
    banned_tokens: Sequence[str]
    conversations: int  # How many of the latest conversations keep their cache.
    choose_spec: Callable[[Body, Sequence[RolloutSpec]], RolloutSpec] = matching_spec
    framing: RowSettings = field(default_factory=RowSettings)  # The system prompt and the prompt template to apply.

    def prepared(self, request: TurnRequest) -> TurnRequest:
        """Validate a request that belongs to no episode, and frame its messages as those of a training row."""
        request = self.chat.checked(request)
        if not request.messages:
            return request
        if self.framing.prompt_template is not None and all(x["role"] != "user" for x in request.messages):
            raise RowError("messages must have one by the user, for data.prompt_template to act on")
        conversation = framed(Conversation(request.messages, given=len(request.messages)), self.framing)
        return replace(request, messages=conversation.messages)


class Call(NamedTuple):
    """A request for a turn of the episode that has this secret."""

    secret: str
    request: TurnRequest
    answer: Callable[[TurnResponse | Exception], None]
    is_wanted: Callable[[], bool]  # A client may give up, and ask again.


class PendingCompletion(NamedTuple):
    """A completion request from an outside client. The engine answers it, but it is never journalled or trained on."""

    request: Request
    answer: Callable[[Completion], None]
    is_wanted: Callable[[], bool]  # It may have waited through a whole update.


class Inbox:
    """The queues that the server's thread fills and the engine's thread empties."""

    def __init__(self) -> None:
        self.bell, self._bell_writer = socket.socketpair()  # `bell` is readable once a request has come.
        for end in (self.bell, self._bell_writer):
            end.setblocking(False)
        self._calls: deque[Call] = deque()
        self._completions: deque[PendingCompletion] = deque()

    def put(self, item: Call | PendingCompletion) -> None:
        if isinstance(item, Call):
            self._calls.append(item)
        else:
            self._completions.append(item)
        with contextlib.suppress(BlockingIOError):
            self._bell_writer.send(b".")

    def take_calls(self) -> list[Call]:
        with contextlib.suppress(BlockingIOError):
            self.bell.recv(1 << 16)
        return [self._calls.popleft() for _ in range(len(self._calls))]

    def take_completions(self) -> list[PendingCompletion]:
        pending = [self._completions.popleft() for _ in range(len(self._completions))]
        return [completion for completion in pending if completion.is_wanted()]

    def close(self) -> None:
        self.bell.close()
        self._bell_writer.close()


class Api:
    """The routes. They raise `ValueError` for a bad request, `LimitError`, or `LookupError` for an unknown episode."""

    def __init__(self, model: ServedModel) -> None:
        self.model, self.inbox, self._chat, self._specs = model, Inbox(), model.chat, model.specs
        self._caches: OrderedDict[tuple[int, ...], object] = OrderedDict()  # Of outside clients' latest conversations.

    def listing(self) -> Json:
        """Return the model's entry in `/v1/models`."""
        entry = {"id": self.model.name, "object": "model", "created": 0, "owned_by": "pawl"}
        return entry | {"max_model_len": self._specs[0].max_length}

    def drop_caches(self) -> None:
        """Forget the conversations' cached keys and values. Any thread may call this."""
        self._caches = OrderedDict()

    def tokenize(self, body: Body) -> Json:
        tokens, _ = self._prompt(body, self.model.prepared(read_turn_request(body, is_chat="messages" in body)))
        return {"tokens": tokens, "count": len(tokens), "max_model_len": self._specs[0].max_length}

    async def complete(self, body: Body, is_chat: bool, secret: str | None) -> Json:
        require_banned(body, self.model.banned_tokens)
        request, choices = read_turn_request(body, is_chat), range(Choices.read(body).n)
        if secret is None and isinstance(body.get(EPISODE_FIELD), str):
            secret, request = body[EPISODE_FIELD], replace(request, keeps_ids=True)
        if secret is None:
            request = self.model.prepared(request)
            replies = await asyncio.gather(*(self._sample(body, request, index) for index in choices))
        else:
            replies = await asyncio.gather(*(self._take_turn(secret, request) for _ in choices))
        return completion_body(body, replies, self.model.name, self._chat.decode, is_chat)

    async def _take_turn(self, secret: str, request: TurnRequest) -> TurnResponse:
        future, answer = _promise()
        self.inbox.put(Call(secret, request, answer, lambda: not future.cancelled()))
        return await future

    async def _sample(self, body: Body, request: TurnRequest, index: int) -> TurnResponse:
        spec, (prompt_ids, sampled) = self.model.choose_spec(body, self._specs), self._prompt(body, request)
        seed = secrets.randbits(63) if body.get("seed") is None else derive_seed(0, repr(body["seed"]), index)
        spec = replace(spec, max_new_tokens=request.max_tokens or spec.max_new_tokens, records_routes=False)
        generation = self._chat.engine_request(request, prompt_ids, seed, spec, self._caches.pop(sampled, None))
        future, answer = _promise()
        self.inbox.put(PendingCompletion(generation, answer, lambda: not future.cancelled()))
        completion = await future
        if completion.cache and body.get("return_tokens_as_token_ids"):  # Otherwise the ids will not come back.
            caches = self._caches
            caches[*prompt_ids, *completion.token_ids.tolist()] = completion.cache
            while len(caches) > self.model.conversations:
                caches.popitem(last=False)
        return self._chat.reply(request, generation, completion)

    def _prompt(self, body: Body, request: TurnRequest) -> tuple[list[int], tuple[int, ...]]:
        """Return the prompt's ids, and the prefix of them that the client sent as ids."""
        sampled, covered = sampled_prefix(body, request.messages) if request.messages else ([], 0)
        if covered:
            self._chat.require_ids(sampled, "the prefix")
        return self._chat.prompt_ids(request, sampled, covered), tuple(sampled)


def _promise() -> tuple[asyncio.Future[Any], Callable[[Any], Any]]:
    """Return a future of this event loop, and a function with which another thread settles it."""
    loop = asyncio.get_running_loop()
    future = loop.create_future()

    def settle(result: Any) -> None:
        if not future.done():
            (future.set_exception if isinstance(result, Exception) else future.set_result)(result)

    return future, lambda result: loop.call_soon_threadsafe(settle, result)
