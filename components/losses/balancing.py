"""The two ways to even out the use of experts: a loss, and a bias that steers each router's choice."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pawl.components.losses.base import LossBatch, LossOutput, Mean, ModelOutput, Totals
from pawl.components.records import Sample


def imbalance(counts: Tensor, scores: Tensor) -> Tensor:
    """Return the Switch Transformer's measure for a set of tokens, which is 1 if they use all experts equally.

    Along the last axis, `counts` has how many of the tokens each expert took, and `scores` its summed probabilities.
    """
    shares = counts / counts.sum(-1, keepdim=True).clamp(min=1)
    tokens = scores.detach().sum(-1).round().clamp(min=1)  # Each token's probabilities add up to 1.
    return counts.shape[-1] * (shares * scores).sum(-1) / tokens


def bias_step(load: Tensor, rate: float) -> Tensor:
    """Return DeepSeek V3's change of the biases: `rate` upwards for experts below the mean load, downwards above it."""
    return rate * (load.sum(-1, keepdim=True) - load * load.shape[-1]).sign()


@dataclass(frozen=True)
class BalancingLoss:
    """The mean over samples of each sample's imbalance, summed over the routers.

    An imbalance over a whole microbatch, as transformers has it, would depend on how the samples are packed.
    """

    coef: float
    outputs = frozenset[ModelOutput](["imbalance"])
    needs_whole_groups = False

    def counts(self, sample: Sample) -> Totals:
        return {"balanced_samples": sample.weight * bool(sample.num_trained)}

    def contributes(self, sample: Sample) -> bool:
        return bool(sample.weight and sample.num_trained)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        mean = Mean((outputs["imbalance"].double() * batch.weights).sum(), batch.weights.sum())
        return LossOutput(self.coef * mean.total / (totals["balanced_samples"] or 1.0), {"load_balancing_loss": mean})
