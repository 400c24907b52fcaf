"""The loss protocol, and the flat batch of trained tokens that a loss is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from pawl.components.records import Sample

ModelOutput = Literal["logprobs", "unfiltered_logprobs", "entropy", "values", "terms"]
Totals = Mapping[str, float]


@dataclass(frozen=True)
class LossBatch:
    """The trained tokens of some samples, end to end. Masked tokens are absent, so they can affect nothing."""

    columns: Mapping[str, Tensor]  # [tokens] each
    sample_index: Tensor  # [tokens]
    weights: Tensor  # [samples]
    rewards: Tensor  # [samples]
    group_ids: Tensor  # [samples]
    components: Mapping[str, Tensor]  # [samples] each: the named rewards, with 0 where a sample lacks one.

    @classmethod
    def of(cls, samples: Sequence[Sample], device: torch.device) -> "LossBatch":
        def tensor(values: np.ndarray | list[float]) -> Tensor:
            return torch.as_tensor(values, dtype=torch.float64, device=device)

        columns = {
            name: tensor(np.concatenate([sample.columns[name][sample.loss_mask] for sample in samples]))
            for name in samples[0].columns
        }
        index = np.repeat(np.arange(len(samples)), [sample.num_trained for sample in samples])
        weights, rewards = [sample.weight for sample in samples], [sample.grade.reward for sample in samples]
        group_ids = torch.tensor([sample.group_id for sample in samples], device=device)
        components = {
            name: tensor([sample.grade.components.get(name, 0.0) for sample in samples])
            for name in sorted({name for sample in samples for name in sample.grade.components})
        }
        return cls(
            columns, torch.as_tensor(index, device=device), tensor(weights), tensor(rewards), group_ids, components
        )

    @property
    def lengths(self) -> Tensor:
        """Each sample's trained tokens."""
        return self.sample_index.bincount(minlength=len(self.weights))

    def token_mean(self, values: Tensor) -> "Mean":
        weights = self.weights[self.sample_index]
        return Mean((values * weights).sum(), weights.sum())

    def sample_sum(self, values: Tensor) -> Tensor:
        return values.new_zeros(len(self.weights)).index_add(0, self.sample_index, values)

    def sample_mean(self, values: Tensor, mask: Tensor) -> Tensor:
        return self.sample_sum(values * mask) / self.sample_sum(mask.to(values.dtype)).clamp(min=1)


class Mean(NamedTuple):
    """An average kept as its two parts, so that it adds up over microbatches and ranks."""

    total: Tensor
    weight: Tensor


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor
    means: Mapping[str, Mean] = field(default_factory=dict)
    minima: Mapping[str, Tensor] = field(default_factory=dict)
    maxima: Mapping[str, Tensor] = field(default_factory=dict)


class Loss(Protocol):
    """A pure function whose values on the parts of an update add up to its value on the whole."""

    @property
    def outputs(self) -> frozenset[ModelOutput]:
        """What the trainer must compute at each trained token."""

    @property
    def needs_whole_groups(self) -> bool:
        """Whether it compares a group's samples, which must then be in one microbatch."""

    def counts(self, sample: Sample) -> Totals:
        """The sample's share of each divisor."""

    def contributes(self, sample: Sample) -> bool:
        """False only if the sample adds nothing to loss or gradient, whatever the model outputs."""

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        """This batch's share of the loss. `totals` are the counts summed over the whole update."""


class LogitReader(Protocol):
    """Turns whole rows of logits into a few `terms` for each trained token of a microbatch, a block at a time."""

    @property
    def terms(self) -> int: ...

    @property
    def widest_row(self) -> int:
        """Of the logits that it makes itself, for the size of a block."""

    @property
    def may_begin(self) -> np.ndarray:
        """For each token, whether a block may begin there."""

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        """[tokens, terms] from float32 [tokens, vocabulary]. It is called again for the backward pass."""


@runtime_checkable
class ReadsLogits(Protocol):
    """A loss that needs more of the logits than fits in memory at once. It is given its reader's `terms`."""

    def reader(self, samples: Sequence[Sample], device: torch.device) -> LogitReader: ...


def reader_for(loss: Loss, samples: Sequence[Sample], device: torch.device) -> LogitReader | None:
    return loss.reader(samples, device) if samples and isinstance(loss, ReadsLogits) else None


class OverEveryToken:
    """For a loss that is a plain mean over the trained tokens."""

    needs_whole_groups = False

    def counts(self, sample: Sample) -> Totals:
        return {"tokens": sample.weight * sample.num_trained}

    def contributes(self, sample: Sample) -> bool:
        return bool(sample.weight and sample.num_trained)


def sum_counts(loss: Loss, samples: Iterable[Sample]) -> dict[str, float]:
    totals: dict[str, float] = {}
    for sample in samples:
        for name, count in loss.counts(sample).items():
            totals[name] = totals.get(name, 0.0) + count
    return totals
