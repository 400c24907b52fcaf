"""The small records that tasks pass to each other. They point into the run directory and hold no tensors."""

from collections.abc import Callable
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
    group_ids: tuple[int, ...]
    entries: tuple[str, ...]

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
