"""The loss protocol, and the flat batch of trained tokens that a loss is given."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from pawl.components.core.hardware import to_device
from pawl.components.records import Sample

# `imbalance` has a value for each sample, and the others have one for each trained token.
ModelOutput = Literal["logprobs", "unfiltered_logprobs", "entropy", "values", "terms", "imbalance"]
Totals = Mapping[str, float]


@dataclass(frozen=True)
class LossBatch:
    """The trained tokens of several samples, concatenated. Masked tokens are absent, so they cannot affect a loss."""

    columns: Mapping[str, Tensor]  # [tokens] each
    sample_index: Tensor  # [tokens]
    weights: Tensor  # [samples]
    rewards: Tensor  # [samples]
    group_ids: Tensor  # [samples]
    components: Mapping[str, Tensor]  # [samples] each: the named rewards, with 0 where a sample lacks one.

    @classmethod
    def of(cls, samples: Sequence[Sample], device: torch.device) -> "LossBatch":
        def tensor(values: np.ndarray | list[float]) -> Tensor:
            return to_device(values, device, torch.float64)

        columns = {
            name: tensor(np.concatenate([sample.columns[name][sample.loss_mask] for sample in samples]))
            for name in samples[0].columns
            if all(name in sample.columns for sample in samples)
        }
        index = np.repeat(np.arange(len(samples)), [sample.num_trained for sample in samples])
        weights, rewards = [sample.weight for sample in samples], [sample.grade.reward for sample in samples]
        group_ids = to_device([sample.group_id for sample in samples], device)
        components = {
            name: tensor([sample.grade.components.get(name, 0.0) for sample in samples])
            for name in sorted({name for sample in samples for name in sample.grade.components})
        }
        return cls(columns, to_device(index, device), tensor(weights), tensor(rewards), group_ids, components)

    @property
    def lengths(self) -> Tensor:
        """The number of trained tokens in each sample."""
        return self.sample_sum(torch.ones_like(self.sample_index))  # `bincount` would wait for a GPU.

    def token_mean(self, values: Tensor) -> "Mean":
        """Return the mean of per-token values, with each token weighted as its sample is."""
        weights = self.weights[self.sample_index]
        return Mean((values * weights).sum(), weights.sum())

    def sample_sum(self, values: Tensor) -> Tensor:
        """Return each sample's sum of per-token values."""
        return values.new_zeros(len(self.weights)).index_add(0, self.sample_index, values)

    def sample_mean(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return each sample's mean of the per-token values where `mask` is true."""
        return self.sample_sum(values * mask) / self.sample_sum(mask.to(values.dtype)).clamp(min=1)


class Mean(NamedTuple):
    """A mean kept as numerator and denominator, so that it adds up over microbatches and ranks."""

    total: Tensor
    weight: Tensor


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor
    means: Mapping[str, Mean] = field(default_factory=dict)
    minima: Mapping[str, Tensor] = field(default_factory=dict)
    maxima: Mapping[str, Tensor] = field(default_factory=dict)


class Loss(Protocol):
    """A pure function whose values on an update's microbatches add up to its value on the whole update."""

    @property
    def outputs(self) -> frozenset[ModelOutput]:
        """The model outputs that the trainer must compute at each trained token."""

    @property
    def needs_whole_groups(self) -> bool:
        """Whether the loss compares a group's samples, which must then be in one microbatch."""

    def counts(self, sample: Sample) -> Totals:
        """Return what the sample adds to each of the update's totals, such as the divisor in `{"tokens": 12}`."""

    def contributes(self, sample: Sample) -> bool:
        """Return False only if the sample adds nothing to the loss or gradient, whatever the model outputs."""

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        """Return this batch's part of the loss. `totals` are the `counts` summed over the whole update."""


class LogitReader(Protocol):
    """A function that reduces each trained token's logits to a few `terms`, one block of tokens at a time."""

    @property
    def terms(self) -> int: ...

    @property
    def widest_row(self) -> int:
        """The width of any logits that the reader computes itself, which limits the size of a block."""

    @property
    def may_begin(self) -> np.ndarray:
        """For each token, whether a block may begin at that token."""

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        """Return [tokens, terms] for float32 [tokens, vocabulary] logits. The backward pass calls this again."""


@runtime_checkable
class ReadsLogits(Protocol):
    """A loss that needs whole logits, which do not fit in memory at once. It gets its reader's `terms` as an output."""

    def reader(self, samples: Sequence[Sample], device: torch.device) -> LogitReader: ...


@dataclass(frozen=True)
class SummedLoss:
    """Several losses added, which share one pass. Divisors with the same name must count the same thing."""

    parts: tuple[Loss, ...]  # Only the first may read logits.

    @property
    def outputs(self) -> frozenset[ModelOutput]:
        return frozenset(name for part in self.parts for name in part.outputs)

    @property
    def needs_whole_groups(self) -> bool:
        return any(part.needs_whole_groups for part in self.parts)

    def counts(self, sample: Sample) -> Totals:
        return {name: count for part in self.parts for name, count in part.counts(sample).items()}

    def contributes(self, sample: Sample) -> bool:
        return any(part.contributes(sample) for part in self.parts)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        results = [part(outputs, batch, totals) for part in self.parts]
        return LossOutput(
            sum((result.loss for result in results[1:]), results[0].loss),
            {name: x for result in results for name, x in result.means.items()},
            {name: x for result in results for name, x in result.minima.items()},
            {name: x for result in results for name, x in result.maxima.items()},
        )


def reader_for(loss: Loss, samples: Sequence[Sample], device: torch.device) -> LogitReader | None:
    loss = loss.parts[0] if isinstance(loss, SummedLoss) else loss
    return loss.reader(samples, device) if samples and isinstance(loss, ReadsLogits) else None


class TokenMeanLoss:
    """The base class of a loss that is a plain mean over the trained tokens. `totals["tokens"]` is its divisor."""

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
