"""The tokens of one episode, each in the context that it was sampled in."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

import numpy as np

from pawl.components.data.messages import Message
from pawl.components.engines.base import Completion
from pawl.components.episodes.exchange import Ask
from pawl.components.images.messages import media_of
from pawl.components.records import SAMPLER_LOGPROBS, WEIGHT_VERSION, EpisodeRecord, Sample


@dataclass(eq=False)
class Context:
    """One conversation. An agent may keep several, or start over."""

    token_ids: list[int] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    turns: list[tuple[int, Completion]] = field(default_factory=list)  # With the place of each one's first token.
    cache: object = None
    is_waiting: bool = False  # For a turn, so that no other may continue it.

    def leads_to(self, ask: Ask) -> bool:
        if self.is_waiting or not self.turns:
            return False
        if isinstance(ask.prompt, list):
            return ask.prompt[: len(self.token_ids)] == self.token_ids
        history = list(map(_gist, ask.messages[: len(self.messages)]))
        return bool(self.messages) and ask.tools == self.tools and history == list(map(_gist, self.messages))

    def extend(self, ask: Ask, prompt_ids: Sequence[int], completion: Completion, reply: Message | None) -> None:
        self.token_ids = [*prompt_ids, *completion.token_ids.tolist()]
        self.messages, self.tools = [*ask.messages, reply] if ask.messages and reply else [], ask.tools
        self.turns.append((len(prompt_ids), replace(completion, cache=None)))
        self.cache, self.is_waiting = completion.cache, False


class Transcript:
    def __init__(self) -> None:
        self._contexts: list[Context] = []

    def context_for(self, ask: Ask) -> Context:
        """The longest that this continues, or else a new one."""
        if continued := [context for context in self._contexts if context.leads_to(ask)]:
            return max(continued, key=lambda context: len(context.token_ids))
        for context in self._contexts:  # Seldom needed again, and an agent may leave any number behind.
            context.cache = None
        self._contexts.append(Context())
        return self._contexts[-1]

    def sample(self, id: str, group_id: int) -> Sample:
        """Without a turn it has one token, which is not trained."""
        contexts = [context for context in self._contexts if context.turns]
        token_ids = np.array([id for context in contexts for id in context.token_ids] or [0], dtype=np.int32)
        mask, logprobs, versions = (np.zeros(len(token_ids), dtype) for dtype in (bool, np.float32, np.int32))
        starts = list(accumulate((len(context.token_ids) for context in contexts), initial=0))[:-1]
        for start, context in zip(starts, contexts, strict=True):
            for place, turn in context.turns:
                own = slice(start + place, start + place + len(turn.token_ids))
                mask[own], logprobs[own], versions[own] = True, turn.logprobs, turn.weight_versions
        messages = [message for context in contexts for message in context.messages]
        first_images = accumulate((len(media_of(context.messages)) for context in contexts), initial=0)
        return Sample(
            id,
            group_id,
            token_ids,
            mask,
            {SAMPLER_LOGPROBS: logprobs, WEIGHT_VERSION: versions},
            media=media_of(messages),
            restarts=tuple(zip(starts, first_images, strict=False))[1:],
            episode=EpisodeRecord(messages, sum(len(context.turns) for context in contexts)),
        )


def _gist(message: Message) -> tuple[object, ...]:
    """What a client must hand back of a message. Many trim the text, and add or drop other fields."""
    calls = [call.get("id") for call in message.get("tool_calls", [])]
    return message["role"], message["content"].strip(), calls, media_of([message])
