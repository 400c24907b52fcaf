"""The records that every stage shares."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

Row = dict[str, Any]
FinishReason = Literal["stop", "length"]
Role = Literal["policy", "critic"]  # The parts that learn. A reward model in training stands in the policy's place.

# Names of per-token columns.
SAMPLER_LOGPROBS = "sampler_logprobs"
WEIGHT_VERSION = "weight_version"
OLD_LOGPROBS = "old_logprobs"
REFERENCE_LOGPROBS = "reference_logprobs"
ADVANTAGES = "advantages"
UNFILTERED_OLD_LOGPROBS = "unfiltered_old_logprobs"  # Before top-k and top-p, like the reference's.
VALUES = "values"
RETURNS = "returns"
TEACHER_LOGPROBS = "teacher_logprobs"  # Where a chunk has several tokens, they share its logprob equally.
TEACHER_CHUNKS = "teacher_chunks"  # Numbers the stretches of text that student and teacher both cut out. -1: none.


@dataclass(frozen=True)
class Prompt:
    """One draw of a dataset row. `draw` counts draws from the start of the run and is the group's id."""

    draw: int
    row_index: int
    text: str
    row: Row
    token_ids: tuple[int, ...]
    source: str = "train"  # Its dataset's place in the recipe's `data`: `train`, `validation`, `train.1`...
    opening: dict[str, Any] | None = None  # For episodes: the `messages` that they begin with.
    media: tuple[str, ...] = ()  # The hashes of its images, in order.


@dataclass(frozen=True)
class Grade:
    """A grader's verdict. A failed grading has reward 0 and an `error`."""

    reward: float = 0.0
    components: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False


@dataclass(frozen=True)
class EpisodeRecord:
    """What happened in an episode, for people and metrics. Training reads only the tokens."""

    messages: list[dict[str, Any]]
    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0  # Calls that were malformed, or that raised.
    retries: int = 0


@dataclass(frozen=True, eq=False)
class Annotation:
    """What a stage after `generate` adds to one sample."""

    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    grade: Grade | None = None
    weight: float | None = None
    teaching: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence, context included.

    `loss_mask` and every column are as long as `token_ids`, and entry t describes token t. The mask may have
    gaps, as between the turns of an episode. A `weight` of 0 takes the sample out of sums and divisors alike.
    An agent that begins a new conversation leaves several `contexts` end to end, which do not see each other.
    """

    id: str
    group_id: int
    token_ids: np.ndarray
    loss_mask: np.ndarray
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    media: tuple[str, ...] = ()
    completion: str = ""
    finish_reason: FinishReason = "stop"
    grade: Grade = field(default_factory=Grade)
    weight: float = 1.0
    restarts: tuple[tuple[int, int], ...] = ()  # Where each further context begins, in `token_ids` and in `media`.
    episode: EpisodeRecord | None = None
    teaching: Mapping[str, np.ndarray] = field(default_factory=dict)  # Teachers' bulky outputs, in their own shapes.

    @property
    def num_trained(self) -> int:
        return int(self.loss_mask.sum())

    def contexts(self) -> list["Sample"]:
        """What a model reads one at a time. Their trained tokens, end to end, are this sample's."""
        if not self.restarts:
            return [self]
        bounds = pairwise([(0, 0), *self.restarts, (len(self.token_ids), len(self.media))])
        return [
            Sample(self.id, self.group_id, self.token_ids[a:b], self.loss_mask[a:b], media=self.media[first:last])
            for (a, first), (b, last) in bounds
        ]

    def spread(self, values: np.ndarray | float) -> np.ndarray:
        """A column that holds `values` at the trained tokens and 0 elsewhere."""
        column = np.zeros(len(self.token_ids), dtype=np.float32)
        column[self.loss_mask] = values
        return column

    def annotated(self, note: Annotation) -> "Sample":
        return replace(
            self,
            columns={**self.columns, **note.columns},
            teaching={**self.teaching, **note.teaching},
            grade=self.grade if note.grade is None else note.grade,
            weight=self.weight if note.weight is None else note.weight,
        )


@dataclass(frozen=True, eq=False)
class Group:
    """The samples of one prompt draw."""

    prompt: Prompt
    samples: tuple[Sample, ...]

    @property
    def id(self) -> int:
        return self.prompt.draw


def runs_of(mask: np.ndarray) -> list[list[int]]:
    """The start and end of each stretch where it is true."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def samples_of(groups: Iterable[Group]) -> list[Sample]:
    return [sample for group in groups for sample in group.samples]


def contexts_of(samples: Iterable[Sample]) -> list[Sample]:
    return [context for sample in samples for context in sample.contexts()]


@dataclass(frozen=True)
class Sampling:
    """The distribution to sample from. Temperature 0 is greedy."""

    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def filters(self) -> bool:
        return self.top_k is not None or self.top_p < 1.0


@dataclass(frozen=True)
class Update:
    """One optimiser step, of the parts that it has a learning rate for. They are all in one model."""

    sample_ids: list[str]
    rates: dict[Role, float]
    weight_decays: dict[Role, float] = field(default_factory=dict)  # Of the parts that have a schedule for it.


@dataclass(frozen=True)
class Layout:
    """Where one update is computed. It may change between a step and its replay, as the maths does not depend on it."""

    totals: dict[str, float]
    microbatches: list[list[list[str]]]  # Sample ids, by share and microbatch.
    group_ids: list[list[int]]  # By share: the groups that its ranks must read.
    computed_samples: int
    computed_tokens: int


Plan = list[tuple[Update, Layout]]
