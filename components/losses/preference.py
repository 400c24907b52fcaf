"""Losses on pairs. A pair is a group of two samples, of which the chosen one has the higher reward."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn.functional import logsigmoid

from pawl.components.losses.base import LossBatch, LossOutput, Mean, ModelOutput, Totals
from pawl.components.losses.custom import call_custom
from pawl.components.records import REFERENCE_LOGPROBS, Sample


class PairLoss:
    """The base class of a loss that is a mean over pairs. `totals["pairs"]` is its divisor."""

    needs_whole_groups = True

    def counts(self, sample: Sample) -> Totals:
        return {"pairs": sample.weight / 2}

    def contributes(self, sample: Sample) -> bool:
        return bool(sample.weight)


@dataclass(frozen=True)
class DpoLoss(PairLoss):
    beta: float = 0.1
    length_normalised: bool = False
    preference_coef: float = 1.0
    sft_coef: float = 0.0
    sft_length_normalised: bool = False
    function: str | None = None
    outputs = frozenset[ModelOutput](["logprobs"])

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        logprobs, pairs = outputs["logprobs"].double(), Pairs(batch)
        lengths = batch.lengths.clamp(min=1)
        scores = batch.sample_sum(logprobs - batch.columns[REFERENCE_LOGPROBS])
        means = pairs.compare(scores / lengths if self.length_normalised else scores, self.beta, self.function)
        nll = -batch.sample_sum(logprobs) / (lengths if self.sft_length_normalised else 1)
        means["sft_loss"] = pairs.mean(nll[pairs.chosen] * bool(self.sft_coef))
        total = self.preference_coef * means["preference_loss"].total + self.sft_coef * means["sft_loss"].total
        return LossOutput(total / (totals["pairs"] or 1.0), means)


@dataclass(frozen=True)
class RewardModelLoss(PairLoss):
    """The Bradley-Terry loss. Each sample has one trained token, whose value is the sample's score."""

    function: str | None = None
    outputs = frozenset[ModelOutput](["values"])

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        means = Pairs(batch).compare(batch.sample_sum(outputs["values"].double()), 1.0, self.function)
        return LossOutput(means.pop("preference_loss").total / (totals["pairs"] or 1.0), means)


class Pairs:
    """A batch's pairs. `chosen` and `rejected` hold one sample index for each pair."""

    def __init__(self, batch: LossBatch) -> None:
        by_reward = batch.rewards.argsort(descending=True, stable=True)
        self.chosen, self.rejected = by_reward[batch.group_ids[by_reward].argsort(stable=True)].view(-1, 2).T
        if not batch.group_ids[self.chosen].equal(batch.group_ids[self.rejected]):
            raise ValueError("a pair was split between microbatches")
        self._weights = batch.weights[self.chosen]

    def mean(self, values: Tensor) -> Mean:
        return Mean((values * self._weights).sum(), self._weights.sum())

    def compare(self, scores: Tensor, scale: float, function: str | None) -> dict[str, Mean]:
        """Return the preference loss and its metrics, given one score per sample."""
        chosen, rejected = scores[self.chosen], scores[self.rejected]
        terms = -logsigmoid(scale * (chosen - rejected))
        if function:
            sizes = {"pair": len(chosen)}
            terms = call_custom("algorithm.loss.function", function, sizes, scale * chosen, scale * rejected)
        return {
            "preference_loss": self.mean(terms),
            "accuracy": self.mean(chosen > rejected),
            "rewards_chosen_mean": self.mean(chosen.detach()),
            "rewards_rejected_mean": self.mean(rejected.detach()),
        }
