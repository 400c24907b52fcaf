"""What passes between an episode's process and the replica that samples for it."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pawl.components.data.messages import Message
from pawl.components.episodes.toolbox import ToolCall
from pawl.components.records import FinishReason, Grade, Row, Sampling


class LimitError(Exception):
    """The episode has used up its turns or tokens. That ends it, and is no failure."""


@dataclass(frozen=True)
class Assignment:
    source: str  # As in `Prompt`.
    row: Row
    messages: list[Message]
    seed: int
    sampling: Sampling
    max_new_tokens: int
    base_url: str | None


@dataclass(frozen=True)
class Ask:
    """For the policy's next turn in a conversation or, with a `prompt`, for what follows some text or ids."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    prompt: str | list[int] | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    is_remote: bool = False  # OpenAI's API has no place for a malformed call, and a client may name no local file.
    made_at: float = field(default_factory=time.monotonic)


class Turn(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class Reply:
    history: list[Message]  # The ask's messages, with stored images: their files may change.
    message: Message
    calls: list[ToolCall]  # In the order of the message's `tool_calls`.
    finish_reason: FinishReason
    turn: Turn


@dataclass(frozen=True)
class Ending:
    grade: Grade
    tool_errors: int = 0
    # Of an episode whose calls did not pass through its own replica.
    turns: list[Turn] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
