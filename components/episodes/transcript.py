"""The tokens of an episode, each in the conversation that it was sampled in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from pawl.components.engines.base import Completion
from pawl.components.episodes.turns import TOKEN_FIELDS, Turn, TurnRequest
from pawl.components.images.messages import media_of
from pawl.components.records import (
    SAMPLER_LOGPROBS,
    TURN_PENALTIES,
    WEIGHT_VERSION,
    EpisodeRecord,
    Sample,
    extended_routes,
)
from pawl.components.rows.messages import Message


@dataclass(eq=False)
class Context:
    """One conversation. An agent may keep several, or start over."""

    token_ids: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    template_kwargs: dict[str, Any] | None = None
    turns: list[tuple[int, Completion]] = field(default_factory=list)  # With the index of each turn's first token.
    penalties: dict[int, float] = field(default_factory=dict)  # The advantages of faulty turns, by that index.
    routes: np.ndarray | None = None
    cache: object = None
    is_waiting: bool = False  # Whether a turn is being sampled, in which case no other request may continue it.
    replaces: "Context | None" = None  # The context of the same conversation that the chat template rewrote.

    def is_continued_by(self, request: TurnRequest) -> bool:
        if self.is_waiting or not self.turns:
            return False
        if isinstance(request.prompt, list):
            return request.prompt[: len(self.token_ids)] == self.token_ids
        if not self.messages or (request.tools, request.template_kwargs) != (self.tools, self.template_kwargs):
            return False
        return list(map(_essentials, request.messages[: len(self.messages)])) == list(map(_essentials, self.messages))

    def extend(
        self, request: TurnRequest, prompt_ids: Sequence[int], completion: Completion, reply: Message | None
    ) -> None:
        self.token_ids = [*prompt_ids, *completion.token_ids.tolist()]
        whole = reply and reply | {"content": request.prefill + reply["content"]}
        history = [{name: x for name, x in message.items() if name not in TOKEN_FIELDS} for message in request.messages]
        self.messages = [*history, whole] if history and whole else []
        self.tools, self.template_kwargs = request.tools, request.template_kwargs
        if completion.routes is not None:
            self.routes = extended_routes(self.routes, completion.routes, len(self.token_ids))
        self.turns.append((len(prompt_ids), replace(completion, cache=None, routes=None)))
        self.cache, self.is_waiting = completion.cache, False

    def has(self, turn: Turn) -> bool:
        start = len(turn.prompt_ids)
        is_at_start = any(at == start and own.token_ids.tolist() == turn.token_ids for at, own in self.turns)
        return is_at_start and self.token_ids[:start] == turn.prompt_ids


class Transcript:
    """The tokens of one episode, each in the context that it was sampled in."""

    def __init__(self) -> None:
        self._contexts: list[Context] = []

    def context_for(self, request: TurnRequest) -> Context:
        """Return the longest context that the request continues, or else a new one."""
        if continued := [context for context in self._contexts if context.is_continued_by(request)]:
            return max(continued, key=lambda context: (len(context.messages), len(context.token_ids)))
        return self.new_context()

    def context_ending_with(self, token_ids: list[int]) -> Context:
        """Return the context that has exactly these ids, or else a new one."""
        found = (context for context in self._contexts if not context.is_waiting and context.token_ids == token_ids)
        return next(found, None) or self.new_context()

    def context_with(self, turn: Turn) -> Context | None:
        return next((context for context in self._contexts if context.has(turn)), None)

    def keep_only(self, turns: Sequence[Turn]) -> None:
        """Leave all other turns untrained, such as those in which the policy was asked to judge."""
        for context in self._contexts:
            starts = {len(turn.prompt_ids) for turn in turns if context.has(turn)}
            context.turns = [(start, turn) for start, turn in context.turns if start in starts]

    def new_context(self, replaces: Context | None = None) -> Context:
        for context in self._contexts:  # Old caches are seldom needed, and an agent may leave any number behind.
            context.cache = None
        self._contexts.append(Context(replaces=replaces))
        return self._contexts[-1]

    def sample(self, id: str, group_id: int) -> Sample:
        """Join all contexts into one sample. An episode without a turn gives a single token, which is not trained."""
        contexts = [context for context in self._contexts if context.turns]
        token_ids = np.array([id for context in contexts for id in context.token_ids] or [0], dtype=np.int32)
        mask, logprobs, versions = (np.zeros(len(token_ids), dtype) for dtype in (bool, np.float32, np.int32))
        penalties = np.zeros_like(logprobs)
        starts = list(accumulate((len(context.token_ids) for context in contexts), initial=0))[:-1]
        for start, context in zip(starts, contexts, strict=True):
            for offset, turn in context.turns:
                span = slice(start + offset, start + offset + len(turn.token_ids))
                mask[span], logprobs[span], versions[span] = True, turn.logprobs, turn.weight_versions
                penalties[span] = context.penalties.get(offset, 0.0)
        routes = [context.routes for context in contexts if context.routes is not None]
        replaced = {context.replaces for context in contexts}
        messages = [message for context in contexts if context not in replaced for message in context.messages]
        first_images = accumulate((len(media_of(context.messages)) for context in contexts), initial=0)
        return Sample(
            id,
            group_id,
            token_ids,
            mask,
            {SAMPLER_LOGPROBS: logprobs, WEIGHT_VERSION: versions}
            | ({TURN_PENALTIES: penalties} if penalties.any() else {}),
            routes=np.concatenate(routes) if routes else None,
            media=media_of([message for context in contexts for message in context.messages]),
            context_starts=tuple(zip(starts, first_images, strict=False))[1:],
            episode=EpisodeRecord(messages, sum(len(context.turns) for context in contexts)),
        )


def _essentials(message: Message) -> tuple[object, ...]:
    """Return the parts of a message that a client must send back. Many trim the text, and add or drop other fields."""
    calls = [call.get("id") for call in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), calls, media_of([message])
