"""The small records that tasks pass to each other. They point into the run directory and hold no tensors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

Metrics = dict[str, float | None]  # None stands for a value that is not finite.
Stage = Literal["load", "generate", "score", "select", "logprob", "advantage", "pack", "train"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class RunHandle:
    directory: str


@dataclass(frozen=True)
class Progress:
    """A run's position: the steps finished, which is also the policy's version, and the prompts drawn."""

    step: int = 0
    cursor: int = 0


@dataclass(frozen=True)
class Batch:
    """Prompt groups in the journal: the entry that sampled them, then the entries that annotated them."""

    step: int
    group_ids: Sequence[int]
    entries: tuple[str, ...]
    next_draw: int | None = None  # The next step's first draw, if it does not follow the last of these groups.

    def __post_init__(self) -> None:
        """Store consecutive ids as a range, since Prefect visits every item of a tuple several times per task."""
        if not isinstance(self.group_ids, range):
            ids = tuple(self.group_ids)
            span = range(ids[0], ids[0] + len(ids)) if ids else range(0)
            object.__setattr__(self, "group_ids", span if ids == tuple(span) else ids)

    def extended(self, entry: str) -> "Batch":
        return replace(self, entries=(*self.entries, entry))

    def hash_fields(self) -> dict[str, object]:
        return {"step": self.step, "group_ids": self.group_ids, "entries": self.entries, "next_draw": self.next_draw}


@dataclass(frozen=True)
class PackedBatch:
    """A batch and the journal entry that lays it out in updates, ranks and microbatches."""

    batch: Batch
    entry: str


@dataclass(frozen=True)
class TrainedStep:
    """A step whose updates were applied. `progress` is the run's position after the step."""

    batch: Batch
    progress: Progress
    metrics: Metrics


@dataclass(frozen=True)
class StepFinished:
    step: int
    total_steps: int
    metrics: Metrics


class PrivateNote(str):
    """A message with a second wording that holds a secret. Only a terminal shows it, as logs are often shared."""

    private: str

    def __new__(cls, public: str, private: str = "") -> "PrivateNote":
        note = super().__new__(cls, public)
        note.private = private or public
        return note


class WarningNote(str):
    """A message that a display should make stand out."""


Listener = Callable[[str | StepFinished], None]  # A string is a message for the user.
