"""The scheduler that runs a replica's episodes and its endpoint beside the engine, never blocking on any of them."""

import secrets
import selectors
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import TYPE_CHECKING

from pawl.components.chat.rendering import Renderer
from pawl.components.config.derived import episodic_environments
from pawl.components.config.schema import Recipe
from pawl.components.core.seeds import derive_seed
from pawl.components.engines.base import Completion, Request
from pawl.components.episodes.chat import Chat
from pawl.components.episodes.episode import Episode
from pawl.components.episodes.fork_server import EpisodeForkServer, EpisodeProcess
from pawl.components.episodes.gym_servers import GymServers, StartGym, started_gyms
from pawl.components.episodes.turns import Assignment, Ending, LimitError, TurnRequest, TurnResponse
from pawl.components.errors import PawlError
from pawl.components.models.files import ModelInfo
from pawl.components.records import Grade, Sample, Slot
from pawl.components.rollout.banned_tokens import with_banned_tokens
from pawl.components.rollout.generation import rollout_spec_of

if TYPE_CHECKING:
    from pawl.components.serving.server import Server

_STARTS_PER_POLL = 16  # The most episodes to start between two steps of the engine.


@dataclass(frozen=True, eq=False)
class _RunningEpisode:
    name: Hashable
    episode: Episode
    process: EpisodeProcess
    secret: str  # The part of its base URL that identifies it.


class EpisodeScheduler:
    """The scheduler of episodes. Each sample that is passed to `begin` comes out of `take_finished` exactly once."""

    def __init__(
        self,
        recipe: Recipe,
        chat: Chat,
        episode_forks: EpisodeForkServer | None,
        server: "Server | None",
        gym: GymServers,
    ) -> None:
        self._limits, self._environments = recipe.rollout.episodes, episodic_environments(recipe)
        self._chat, self._episode_forks, self._server, self._gym = chat, episode_forks, server, gym
        self.version = 0  # The version of the engine's weights.
        self._queued: deque[tuple[Hashable, Slot]] = deque()
        self._running: dict[str, _RunningEpisode] = {}
        self._finished: dict[Hashable, Sample] = {}
        self._unsent: dict[Hashable, Request] = {}
        self._answers: dict[Hashable, Callable[[Completion], None]] = {}
        self._request_ids = count()
        self._selector = selectors.DefaultSelector()
        if server:
            self._selector.register(server.inbox.bell, selectors.EVENT_READ)

    @property
    def is_busy(self) -> bool:
        return bool(self._queued or self._running or self._finished)

    def begin(self, name: Hashable, slot: Slot) -> None:
        self._queued.append((name, slot))

    def poll(self, seconds: float, serves: bool) -> Mapping[Hashable, Request]:
        """Wait up to `seconds` for new turns, and return their requests. With `serves`, include outside clients'."""
        if self._gym and self._running:
            self._gym.require_alive()
            serves = True  # Gym may also ask the policy to judge.
        for _ in range(min(len(self._queued), self._limits.concurrency - len(self._running), _STARTS_PER_POLL)):
            self._start(*self._queued.popleft())
            seconds = 0
        for key, _ in self._selector.select(seconds):
            if key.data:
                self._receive(key.data)
        if self._server:
            for secret, turn, answer, is_wanted in self._server.inbox.take_calls():
                if running := self._running.get(secret):
                    self._request_turn(running.episode, turn, answer, is_wanted)
                else:
                    answer(LookupError("This episode has ended, or there is none with this URL."))
            for pending in self._server.inbox.take_completions() if serves else ():
                self._submit(pending.request, pending.answer)
        for running in [running for running in self._running.values() if running.episode.is_overdue]:
            if not running.process.connection.poll():
                error = f"timed out after {self._limits.timeout:g} s (rollout.episodes.timeout)"
                self._end(running, Ending(Grade(error=error, timed_out=True)))
        requests, self._unsent = self._unsent, {}
        return requests

    def deliver(self, request_id: Hashable, completion: Completion) -> None:
        self._answers.pop(request_id)(completion)

    def take_finished(self) -> dict[Hashable, Sample]:
        finished, self._finished = self._finished, {}
        return finished

    def drop_caches(self) -> None:
        """Drop the KV caches of the endpoint's conversations, since nothing signals when those end."""
        if self._server:
            self._server.api.drop_caches()

    def close(self) -> None:
        for running in self._running.values():
            running.process.end()
        for part in (self._episode_forks, self._gym, self._server, self._selector):
            if part is not None:
                part.close()

    def _start(self, name: Hashable, slot: Slot) -> None:
        prompt, spec, secret = slot.prompt, slot.spec, secrets.token_urlsafe(18)
        assert self._episode_forks is not None and prompt.initial_messages is not None
        assignment = Assignment(
            source=prompt.source,
            row=prompt.row,
            messages=prompt.initial_messages,
            seed=derive_seed(spec.seed, prompt.draw, "environment"),  # The episodes of a group share this seed.
            sampling=spec.sampling,
            max_new_tokens=spec.max_new_tokens,
            base_url=self._server.open_episode(secret) if self._server else None,
            gym_urls=self._gym.urls(prompt.source),
            secret=secret,
        )
        process = self._episode_forks.begin(assignment)
        episode = Episode(slot, self._chat, self._limits, self.version, self._environments[prompt.source])
        self._running[secret] = running = _RunningEpisode(name, episode, process, secret)
        self._selector.register(process.connection, selectors.EVENT_READ, running)

    def _receive(self, running: _RunningEpisode) -> None:
        try:
            message = running.process.connection.recv()
        except (EOFError, OSError):
            message = Ending(Grade(error="its process died"))
        except Exception as error:  # Such as an object of a class that only the user's process knows.
            message = Ending(Grade(error=f"a message holds what is not plain data ({error})"))
        if isinstance(message, TurnRequest):
            self._request_turn(running.episode, message, partial(_send_answer, running.process), lambda: True)
        elif isinstance(message, Ending):
            self._end(running, message)
        else:
            running.process.pid = message  # An episode's first message is its process id.

    def _request_turn(
        self,
        episode: Episode,
        turn: TurnRequest,
        answer: Callable[[TurnResponse | Exception], None],
        is_wanted: Callable[[], bool],
    ) -> None:
        def finish(completion: Completion) -> None:
            if is_wanted():
                answer(episode.end_turn(turn, request, context, completion))
            else:
                episode.drop_turn(request, context)

        try:
            turn = self._chat.checked(turn)
            request, context = episode.begin_turn(turn)
        except (LimitError, ValueError) as error:
            answer(error)
        else:
            self._submit(request, finish)

    def _submit(self, request: Request, answer: Callable[[Completion], None]) -> None:
        request_id = "turn", next(self._request_ids)
        self._unsent[request_id], self._answers[request_id] = request, answer

    def _end(self, running: _RunningEpisode, ending: Ending) -> None:
        del self._running[running.secret]
        if self._server:
            self._server.close_episode(running.secret)
        self._selector.unregister(running.process.connection)
        running.process.end()
        slot = running.episode.slot
        sample = running.episode.result(ending, is_agent=self._environments[slot.prompt.source].type == "agent")
        if sample.grade.error:
            self._gym.require_alive(at_once=True)
        if sample.grade.error and slot.retries < self._limits.retries:
            self._queued.appendleft((running.name, replace(slot, retries=slot.retries + 1)))
        else:
            self._finished[running.name] = sample


def _send_answer(process: EpisodeProcess, answer: TurnResponse | Exception) -> None:
    process.send(PawlError(f"the policy cannot be asked: {answer}") if isinstance(answer, ValueError) else answer)


def build_episode_scheduler(
    recipe: Recipe,
    model: ModelInfo,
    renderer: Renderer,
    code: str | None,
    replica: int = 0,
    start_gym: StartGym | None = None,
) -> EpisodeScheduler | None:
    """Start an episode scheduler, or return None if every sample is a single turn and there is no endpoint."""
    environments, endpoint = episodic_environments(recipe), recipe.rollout.endpoint
    if not environments and not endpoint:
        return None
    chat, episode_forks, server = Chat(renderer, model.stop_token_ids, model.vocab_size), None, None
    gyms = started_gyms(environments) if start_gym else {}
    with ExitStack() as stack:
        gym = stack.enter_context(closing(GymServers()))
        if environments:
            episode_forks = stack.enter_context(closing(EpisodeForkServer(recipe)))
            episode_forks.require_code(code)
        if endpoint or gyms or any(settings.type == "agent" for settings in environments.values()):
            from pawl.components.serving.api import ServedModel
            from pawl.components.serving.server import Server

            specs = [rollout_spec_of(recipe, model), rollout_spec_of(recipe, model, held_out=True)]
            specs = [with_banned_tokens(spec, recipe, renderer.tokenizer) for spec in specs]
            rollout = recipe.rollout
            policy = ServedModel(recipe.model.name, chat, specs, rollout.banned_tokens, rollout.episodes.concurrency)
            server = stack.enter_context(closing(Server([policy], endpoint, replica)))
            if start_gym and gyms:
                gym.start(gyms, server.admit_gym(), start_gym)
        stack.pop_all()
    return EpisodeScheduler(recipe, chat, episode_forks, server, gym)
