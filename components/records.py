"""The records that the stages of a training step pass to each other.

A record that goes into hashes, such as the names of journal entries, lists its keys in `hash_fields`. Those keys are a
stored format: keep them when a field is renamed, and leave a new field out while it gives the earlier behaviour.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, Literal

import numpy as np

Row = dict[str, Any]
FinishReason = Literal["stop", "length"]
Role = Literal["policy", "critic"]  # The parts that are trained. A reward model in training has the role `policy`.

# Names of per-token columns.
SAMPLER_LOGPROBS = "sampler_logprobs"
WEIGHT_VERSION = "weight_version"
OLD_LOGPROBS = "old_logprobs"
REFERENCE_LOGPROBS = "reference_logprobs"
ADVANTAGES = "advantages"
UNFILTERED_OLD_LOGPROBS = "unfiltered_old_logprobs"  # Before top-k and top-p, like the reference's.
VALUES = "values"
RETURNS = "returns"
TEACHER_LOGPROBS = "teacher_logprobs"  # A chunk's logprob is divided equally among its tokens.
TEACHER_CHUNKS = "teacher_chunks"  # The index of the span of text that both tokenizers delimit, or -1.
IN_PROMPT = "in_prompt"  # 1 at the trained tokens that belong to the prompt, and not to an answer.
TURN_PENALTIES = "turn_penalties"  # A value other than 0 replaces the token's advantage. Only some samples have it.

# A logged metric of a grade. If it is 1, the sample's loss is masked, while its reward still counts in baselines.
MASKED_BY_ENVIRONMENT = "masked_by_environment"

# Routes are int16 arrays [tokens, routers, top_k]. Row t has the experts that token t went through, in any order.
NO_EXPERT = -1  # Fills the row of a token that the sampler did not process, such as the last one that it sampled.


@dataclass(frozen=True)
class Prompt:
    """One draw of a dataset row. `draw` counts draws from the start of the run and is the group's id."""

    draw: int
    row_index: int
    text: str
    row: Row
    token_ids: tuple[int, ...]
    source: str = "train"  # The dataset's key under the recipe's `data`: `train`, `validation`, `train.1`...
    initial_messages: list[dict[str, Any]] | None = None  # Only an episode has them, and it may have none.
    media: tuple[str, ...] = ()  # The hashes of the prompt's images, in order.

    def hash_fields(self) -> dict[str, object]:
        """Return every field, under the key that format 1 both hashes and stores."""
        row = {"draw": self.draw, "row_index": self.row_index, "text": self.text, "row": self.row}
        opening = None if self.initial_messages is None else {"messages": self.initial_messages}
        return row | {"token_ids": self.token_ids, "source": self.source, "opening": opening, "media": self.media}


@dataclass(frozen=True)
class Grade:
    """The result of grading one sample. A failed grading has an `error`, and reward 0 unless it is `floored`."""

    reward: float = 0.0
    components: Mapping[str, float] = field(default_factory=dict)
    error: str | None = None
    timed_out: bool = False
    transient: bool = False  # The error comes from a service, such as a rate limit, and not from the sample.
    floored: bool = False  # The sample broke the grader, so it has its group's lowest reward and components.
    applies: bool = True  # False if the reward declined to grade the sample, which is no error.
    logged: Mapping[str, float] = field(default_factory=dict)  # Metrics that are not part of the reward.
    remarks: Mapping[str, str] = field(default_factory=dict)  # Any other values that the reward returned, as text.
    weights: Mapping[str, float] = field(default_factory=dict)  # Of those of `environment.rewards` that count here.

    @property
    def is_graded(self) -> bool:
        """Whether the grader computed this reward, and neither failed nor declined."""
        return self.error is None and self.applies

    def value(self, name: str) -> float | None:
        """Return the component or logged metric with this name, or None if the grader gave none."""
        return self.components.get(name, self.logged.get(name)) if self.is_graded else None


@dataclass(frozen=True)
class EpisodeRecord:
    """The transcript and counts of an episode, for people and metrics. Training reads only the tokens."""

    messages: list[dict[str, Any]]
    turns: int = 0
    tool_calls: int = 0
    tool_errors: int = 0  # Calls that were malformed, or that raised.
    retries: int = 0


@dataclass(frozen=True, eq=False)
class Annotation:
    """The values that a stage after `generate` adds to one sample."""

    columns: Mapping[str, np.ndarray] = field(default_factory=dict)
    grade: Grade | None = None
    weight: float | None = None
    teacher_outputs: Mapping[str, np.ndarray] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Sample:
    """One sequence of tokens, including its prompt.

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
    context_starts: tuple[tuple[int, int], ...] = ()  # Where each later context begins in `token_ids` and `media`.
    episode: EpisodeRecord | None = None
    teacher_outputs: Mapping[str, np.ndarray] = field(default_factory=dict)  # Large outputs of teachers, of any shape.
    routes: np.ndarray | None = None  # For router replay: the experts that the sampler chose, with a row per token.

    @property
    def num_trained(self) -> int:
        return int(self.loss_mask.sum())

    def contexts(self) -> list["Sample"]:
        """Split the sample into the contexts that a model reads separately, keeping the trained tokens' order."""
        if not self.context_starts:
            return [self]
        bounds = pairwise([(0, 0), *self.context_starts, (len(self.token_ids), len(self.media))])
        whole = Sample(self.id, self.group_id, self.token_ids, self.loss_mask)
        return [
            replace(
                whole,
                token_ids=self.token_ids[a:b],
                loss_mask=self.loss_mask[a:b],
                media=self.media[first:last],
                routes=None if self.routes is None else self.routes[a:b],
            )
            for (a, first), (b, last) in bounds
        ]

    def spread(self, values: np.ndarray | float) -> np.ndarray:
        """Return a column that holds `values` at the trained tokens and 0 elsewhere."""
        column = np.zeros(len(self.token_ids), dtype=np.float32)
        column[self.loss_mask] = values
        return column

    def annotated(self, note: Annotation) -> "Sample":
        return replace(
            self,
            columns={**self.columns, **note.columns},
            teacher_outputs={**self.teacher_outputs, **note.teacher_outputs},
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

    def annotated(self, notes: Mapping[str, Annotation]) -> "Group":
        return Group(self.prompt, tuple(sample.annotated(notes[sample.id]) for sample in self.samples))


def true_spans(mask: np.ndarray) -> list[list[int]]:
    """Return the start and end of each span in which `mask` is true."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()


def extended_routes(earlier: np.ndarray | None, later: np.ndarray, length: int) -> np.ndarray:
    """Return the routes of a sequence of `length` tokens, from two records that both begin at its first token.

    A token keeps its `earlier` experts, under which the token after it was sampled.
    """
    routes = np.full((length, *later.shape[1:]), NO_EXPERT, dtype=np.int16)
    routes[: len(later)] = later
    if earlier is not None:
        np.copyto(routes[: len(earlier)], earlier, where=earlier != NO_EXPERT)
    return routes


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
    banned_ids: tuple[int, ...] = ()  # Only engines are given these, and remove them before top-k and top-p.

    @property
    def filters(self) -> bool:
        return self.top_k is not None or self.top_p < 1.0

    def hash_fields(self) -> dict[str, object]:
        fields = {"temperature": self.temperature, "top_k": self.top_k, "top_p": self.top_p}
        return {**fields, "banned_ids": self.banned_ids} if self.banned_ids else {**fields}


@dataclass(frozen=True)
class Update:
    """One optimiser step of one model. It trains the roles that have a learning rate in `rates`."""

    sample_ids: list[str]
    rates: dict[Role, float]
    weight_decays: dict[Role, float] = field(default_factory=dict)  # Only for roles with a weight-decay schedule.


@dataclass(frozen=True)
class Layout:
    """The split of one update among ranks and microbatches. A replay may use another, with the same maths."""

    totals: dict[str, float]
    microbatches: list[list[list[str]]]  # Sample ids, by data-parallel shard and microbatch.
    group_ids: list[list[int]]  # For each data-parallel shard, the groups that its ranks must read.
    computed_samples: int
    computed_tokens: int


Plan = list[tuple[Update, Layout]]


@dataclass(frozen=True)
class RolloutSpec:
    """The settings that decide what is sampled, apart from the prompts and the weights."""

    seed: int
    samples_per_prompt: int
    max_new_tokens: int
    max_length: int
    sampling: Sampling
    stop_token_ids: tuple[int, ...] = ()
    stop_strings: tuple[str, ...] = ()
    episodes: str | None = None  # A hash of the episodes' code and limits.
    records_routes: bool = False  # Whether samples get their `routes`.

    def hash_fields(self) -> dict[str, object]:
        draws = {"seed": self.seed, "samples_per_prompt": self.samples_per_prompt, "sampling": self.sampling}
        limits = {"max_new_tokens": self.max_new_tokens, "max_length": self.max_length, "episodes": self.episodes}
        stops = {"stop_token_ids": self.stop_token_ids, "stop_strings": self.stop_strings}
        return draws | limits | stops | ({"records_routes": self.records_routes} if self.records_routes else {})


@dataclass(frozen=True)
class Slot:
    """A sample that has yet to be generated: number `index` of its prompt's group."""

    prompt: Prompt
    index: int
    spec: RolloutSpec
    retries: int = 0
