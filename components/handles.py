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
    """Where a run stands: steps finished, which is also the policy's version, and prompts drawn."""

    step: int = 0
    cursor: int = 0


@dataclass(frozen=True)
class Batch:
    """Prompt groups in the journal: the entry that sampled them, then the entries that annotated them."""

    step: int
    group_ids: Sequence[int]
    entries: tuple[str, ...]
    next_draw: int | None = None  # If the next step is not to begin right after the last of these groups.

    def __post_init__(self) -> None:
        """Consecutive ids become a range, since Prefect visits every item of a tuple, several times in each task."""
        if not isinstance(self.group_ids, range):
            ids = tuple(self.group_ids)
            span = range(ids[0], ids[0] + len(ids)) if ids else range(0)
            object.__setattr__(self, "group_ids", span if ids == tuple(span) else ids)

    def extended(self, entry: str) -> "Batch":
        return replace(self, entries=(*self.entries, entry))


@dataclass(frozen=True)
class PackedBatch:
    """A batch and the journal entry that lays it out in updates, ranks and microbatches."""

    batch: Batch
    entry: str


@dataclass(frozen=True)
class TrainedStep:
    """A step whose updates were applied. `progress` is where it left the run."""

    batch: Batch
    progress: Progress
    metrics: Metrics


@dataclass(frozen=True)
class StepFinished:
    step: int
    total_steps: int
    metrics: Metrics


Listener = Callable[[str | StepFinished], None]  # Text is a note for the user.
