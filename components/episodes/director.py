"""Runs a replica's episodes and its endpoint beside the engine, without ever waiting for one of them."""

import secrets
import selectors
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.chat import Chat
from pawl.components.episodes.episode import Episode
from pawl.components.episodes.exchange import Ask, Assignment, Ending, LimitError, Reply
from pawl.components.episodes.nursery import EpisodeProcess, Nursery
from pawl.components.errors import PawlError
from pawl.components.recipe.data_rules import episodic_environments
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Grade, Sample
from pawl.components.rollout import Slot
from pawl.components.seeds import derive_seed

if TYPE_CHECKING:
    from pawl.components.serving.server import Server

_BEGUN_AT_ONCE = 16  # Between two steps of the engine.


@dataclass(frozen=True, eq=False)
class _Live:
    name: Hashable
    episode: Episode
    process: EpisodeProcess
    secret: str  # In its base URL.


class Director:
    """Each sample that is begun comes out of `take_finished` exactly once."""

    def __init__(self, recipe: Recipe, chat: Chat, nursery: Nursery | None, server: "Server | None") -> None:
        self._limits, self._environments = recipe.rollout.episodes, episodic_environments(recipe)
        self._chat, self._nursery, self._server = chat, nursery, server
        self.version = 0  # Of the engine's weights.
        self._queued: deque[tuple[Hashable, Slot]] = deque()
        self._live: dict[str, _Live] = {}
        self._finished: dict[Hashable, Sample] = {}
        self._unsent: dict[Hashable, Request] = {}
        self._answers: dict[Hashable, Callable[[Completion], None]] = {}
        self._tickets = count()
        self._selector = selectors.DefaultSelector()
        if server:
            self._selector.register(server.inbox.bell, selectors.EVENT_READ)

    @property
    def is_busy(self) -> bool:
        return bool(self._queued or self._live or self._finished)

    def begin(self, name: Hashable, slot: Slot) -> None:
        self._queued.append((name, slot))

    def poll(self, seconds: float, serves: bool) -> Mapping[Hashable, Request]:
        """The turns that are now wanted, after waiting up to so long for one. If it `serves`, also outsiders'."""
        for _ in range(min(len(self._queued), self._limits.concurrency - len(self._live), _BEGUN_AT_ONCE)):
            self._start(*self._queued.popleft())
            seconds = 0
        for key, _ in self._selector.select(seconds):
            if key.data:
                self._hear(key.data)
        if self._server:
            for call in self._server.inbox.take_calls():
                if live := self._live.get(call.secret):
                    self._ask(live.episode, call.ask, call.answer, call.is_wanted)
                else:
                    call.answer(LookupError("This episode has ended, or there is none with this URL."))
            for order in self._server.inbox.take_orders() if serves else ():
                self._submit(order.request, order.answer)
        for live in [live for live in self._live.values() if live.episode.is_overdue]:
            if not live.process.connection.poll():
                error = f"timed out after {self._limits.timeout:g} s (rollout.episodes.timeout)"
                self._end(live, Ending(Grade(error=error, timed_out=True)))
        requests, self._unsent = self._unsent, {}
        return requests

    def deliver(self, ticket: Hashable, completion: Completion) -> None:
        self._answers.pop(ticket)(completion)

    def take_finished(self) -> dict[Hashable, Sample]:
        finished, self._finished = self._finished, {}
        return finished

    def drop_caches(self) -> None:
        """Those of the endpoint's conversations, whose end nothing shows."""
        if self._server:
            self._server.api.drop_caches()

    def close(self) -> None:
        for live in self._live.values():
            live.process.end()
        for part in (self._nursery, self._server, self._selector):
            if part is not None:
                part.close()

    def _start(self, name: Hashable, slot: Slot) -> None:
        prompt, spec, secret = slot.prompt, slot.spec, secrets.token_urlsafe(18)
        assert self._nursery is not None and prompt.opening is not None
        assignment = Assignment(
            source=prompt.source,
            row=prompt.row,
            messages=prompt.opening["messages"],
            seed=derive_seed(spec.seed, prompt.draw, "environment"),  # The samples of a group face the same luck.
            sampling=spec.sampling,
            max_new_tokens=spec.max_new_tokens,
            base_url=self._server.episode_url(secret) if self._server else None,
        )
        process = self._nursery.begin(assignment)
        self._live[secret] = live = _Live(name, Episode(slot, self._chat, self._limits, self.version), process, secret)
        self._selector.register(process.connection, selectors.EVENT_READ, live)

    def _hear(self, live: _Live) -> None:
        try:
            message = live.process.connection.recv()
        except (EOFError, OSError):
            message = Ending(Grade(error="its process died"))
        except Exception as error:  # Such as an object of a class that only the user's process knows.
            message = Ending(Grade(error=f"a message holds what is not plain data ({error})"))
        if isinstance(message, Ask):
            self._ask(live.episode, message, partial(_tell, live.process), lambda: True)
        elif isinstance(message, Ending):
            self._end(live, message)
        else:
            live.process.adopt(message)

    def _ask(
        self, episode: Episode, ask: Ask, answer: Callable[[Reply | Exception], None], is_wanted: Callable[[], bool]
    ) -> None:
        def finish(completion: Completion) -> None:
            if is_wanted():
                answer(episode.end_turn(ask, request, context, completion))
            else:
                episode.drop_turn(request, context)

        try:
            ask = self._chat.checked(ask)
            request, context = episode.begin_turn(ask)
        except (LimitError, ValueError) as error:
            answer(error)
        else:
            self._submit(request, finish)

    def _submit(self, request: Request, answer: Callable[[Completion], None]) -> None:
        ticket = "turn", next(self._tickets)
        self._unsent[ticket], self._answers[ticket] = request, answer

    def _end(self, live: _Live, ending: Ending) -> None:
        del self._live[live.secret]
        self._selector.unregister(live.process.connection)
        live.process.end()
        slot = live.episode.slot
        sample = live.episode.result(ending, is_agent=self._environments[slot.prompt.source].type == "agent")
        if sample.grade.error and slot.retries < self._limits.retries:
            self._queued.appendleft((live.name, replace(slot, retries=slot.retries + 1)))
        else:
            self._finished[live.name] = sample


def _tell(process: EpisodeProcess, answer: Reply | Exception) -> None:
    process.send(PawlError(f"the policy cannot be asked: {answer}") if isinstance(answer, ValueError) else answer)
