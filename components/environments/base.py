"""The environment protocol."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from pawl.components.records import Grade, Row


@dataclass(frozen=True)
class Attempt:
    prompt: str
    completion: str
    row: Row
    source: str = "train"  # As in `Prompt`.


class Environment(Protocol):
    """Runs in a process of its own, which is killed if it hangs. So it need not guard against either."""

    @property
    def batched(self) -> bool:
        """Whether it gains from many attempts per call. If not it gets one, and a failure costs only that one."""

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """One grade for each attempt, in order."""


class Ungraded:
    """For `environment.type` none."""

    batched = True

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        return [Grade()] * len(attempts)
