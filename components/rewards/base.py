"""The base class of rewards, and the attempts that they grade."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pawl.components.records import FinishReason, Grade, Row
from pawl.components.rewards.reasoning import answer_part


@dataclass(frozen=True)
class Attempt:
    """A completion to grade. The first three fields are enough; `AttemptReader` fills in the rest from tokens."""

    prompt: str
    completion: str  # Without special tokens.
    row: Row
    source: str = "train"  # The dataset's key within `data`.
    raw_completion: str | None = None  # With special tokens, including the stop token.
    completion_ids: Sequence[int] = ()
    finish_reason: FinishReason = "stop"
    turns: Sequence[dict[str, Any]] = ()  # An episode's messages after the prompt, up to the completion.
    policy_version: int = 0  # The training step of the weights that sampled it.
    decoded_answer: str | None = None

    @property
    def answer_part(self) -> str:
        """The completion after its reasoning. It is empty if the reasoning never closed."""
        return answer_part(self.completion) if self.decoded_answer is None else self.decoded_answer


class RewardFunction:
    """A reward. It runs in a separate process, which is replaced if it hangs or crashes, so it needs no such guards."""

    batched = False  # Whether `grade` gains from many attempts at once. If not, it gets one, so a failure costs one.
    code_digest: str | None = None  # A hash of any code or weights, besides the settings, that decide the grades.
    bindings: Sequence[Any] = ()  # How a user's functions are called, if the reward has any.

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """Return one grade for each attempt, in order. Override this or `grade_one`."""
        return [self.grade_one(attempt) for attempt in attempts]

    def grade_one(self, attempt: Attempt) -> Grade:
        raise NotImplementedError


class Ungraded(RewardFunction):
    batched = True

    def grade_one(self, attempt: Attempt) -> Grade:
        return Grade()
