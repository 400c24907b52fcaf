"""The messages between a replica and the processes that load and play its episodes."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pawl.components.records import FinishReason, Grade, Row, Sampling
from pawl.components.rows.messages import Message

EPISODE_FIELD = "pawl_episode"  # The field of a request's body in which NeMo Gym passes on an episode's secret.
TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")  # Gym's names for a `Turn`.


class LimitError(Exception):
    """The episode has used up its turns or tokens. That ends the episode, and does not count as a failure."""


class LoadedCode(NamedTuple):
    """The fork server's report on one environment's code."""

    digests: dict[str, str | None]  # The hashes of the files and modules that no earlier environment named.
    needs_redirection: bool  # Whether it is an agent without a parameter `base_url`.


@dataclass(frozen=True)
class Assignment:
    """Everything that a process needs to play one episode."""

    source: str  # The dataset, as in `Prompt`.
    row: Row
    messages: list[Message]
    seed: int
    sampling: Sampling
    max_new_tokens: int
    base_url: str | None
    gym_urls: dict[str, str] = field(default_factory=dict)  # The agents of a NeMo Gym that the replica has started.
    secret: str = ""  # It lets that Gym's calls of the policy name their episode.


@dataclass(frozen=True)
class TurnRequest:
    """A request for the policy's next turn in a conversation or, with a `prompt`, for what follows some text or ids."""

    messages: list[Message] = field(default_factory=list)
    tools: list[Any] = field(default_factory=list)
    prompt: str | list[int] | None = None
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    is_remote: bool = False  # It came over HTTP, so it may name no local file, and a malformed call goes back as text.
    template_kwargs: dict[str, Any] | None = None  # They override the recipe's.
    prefill: str = ""  # The start of the turn, which the policy continues.
    keeps_ids: bool = False  # Whether to go on from the ids that an assistant's message carries, as Gym's do.
    separates_reasoning: bool = False  # Whether the reply has its reasoning in a field of its own.
    made_at: float = field(default_factory=time.monotonic)


class Turn(NamedTuple):
    prompt_ids: list[int]
    token_ids: list[int]
    logprobs: list[float]


@dataclass(frozen=True)
class ToolCall:
    name: str  # Empty if the call is so malformed that it has no readable name.
    arguments: dict[str, Any]
    error: str | None = None  # Why the call could not be read, worded for the model.


@dataclass(frozen=True)
class TurnResponse:
    history: list[Message]  # The request's messages, with stored copies of their images, whose files may change.
    message: Message
    calls: list[ToolCall]  # In the order of the message's `tool_calls`.
    finish_reason: FinishReason
    turn: Turn


@dataclass(frozen=True)
class GymRollout:
    """The answer of a NeMo Gym agent. Its turns are the ones to train on, whichever replica sampled them."""

    given: Any  # The row's input: text, or a list of items.
    outputs: list[Message]  # The items that followed, without their token ids.
    turns: list[Turn]
    last_items: list[Message]  # The item that ends each turn.
    is_flagged: bool  # Gym asks that it not be trained on.


@dataclass(frozen=True)
class Ending:
    """An episode's last message."""

    grade: Grade
    tool_errors: int = 0
    gym: GymRollout | None = None
