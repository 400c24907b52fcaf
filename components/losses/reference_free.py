"""ORPO and SimPO: losses on pairs that score an answer by its mean logprob, and so need no reference model."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from pawl.components.losses.base import LossBatch, LossOutput, Mean, ModelOutput, Totals
from pawl.components.losses.preference import PairLoss, Pairs
from pawl.components.records import IN_PROMPT, Sample

# Float32 logprobs cannot tell values above this from 0, where the odds and their slope are infinite.
_HIGHEST_LOGPROB = -1e-6


def log_odds(logprobs: Tensor) -> Tensor:
    """Return log(p / (1 - p)). A certain answer counts as almost certain, and keeps its gradient."""
    logprobs = logprobs - (logprobs - _HIGHEST_LOGPROB).clamp(min=0).detach()
    return logprobs - (-logprobs.expm1()).log()


class _PairAndTokenLoss(PairLoss):
    """The base class of a mean over pairs plus a mean over the trained tokens of the chosen samples."""

    outputs = frozenset[ModelOutput](["logprobs"])

    def counts(self, sample: Sample) -> Totals:
        return {**super().counts(sample), "chosen_tokens": sample.weight * sample.num_trained * sample.grade.reward}


@dataclass(frozen=True)
class OrpoLoss(_PairAndTokenLoss):
    beta: float = 0.1

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        logprobs, pairs = outputs["logprobs"].double(), Pairs(batch)
        averages = batch.sample_mean(logprobs, batch.columns[IN_PROMPT] == 0)
        odds = log_odds(averages)
        lead = odds[pairs.chosen] - odds[pairs.rejected]
        preference, sft = pairs.mean(-logsigmoid(lead)), _chosen_nll(logprobs, batch)
        loss = sft.total / (totals["chosen_tokens"] or 1.0) + self.beta * preference.total / (totals["pairs"] or 1.0)
        means = {"preference_loss": preference, "sft_loss": sft, "log_odds_ratio": pairs.mean(lead)}
        return LossOutput(loss, means | _pair_metrics(pairs, self.beta * averages, averages))


@dataclass(frozen=True)
class SimpoLoss(_PairAndTokenLoss):
    beta: float = 0.1
    gamma: float = 0.5
    label_smoothing: float = 0.0
    alpha: float = 0.0
    sft_coef: float = 0.0

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        logprobs, pairs = outputs["logprobs"].double(), Pairs(batch)
        averages = batch.sample_sum(logprobs) / batch.lengths.clamp(min=1)
        rewards = self.beta * (-torch.expm1(-self.alpha * averages) / self.alpha if self.alpha else averages)
        lead = rewards[pairs.chosen] - rewards[pairs.rejected] - self.gamma
        terms = -(1 - self.label_smoothing) * logsigmoid(lead) - self.label_smoothing * logsigmoid(-lead)
        preference, sft = pairs.mean(terms), _chosen_nll(logprobs, batch)
        loss = preference.total / (totals["pairs"] or 1.0) + self.sft_coef * sft.total / (
            totals["chosen_tokens"] or 1.0
        )
        means = {"preference_loss": preference, "sft_loss": sft}
        return LossOutput(loss, means | _pair_metrics(pairs, rewards, averages))


def _chosen_nll(logprobs: Tensor, batch: LossBatch) -> Mean:
    weights = (batch.weights * batch.rewards)[batch.sample_index]
    return Mean(-(logprobs * weights).sum(), weights.sum())


def _pair_metrics(pairs: Pairs, rewards: Tensor, averages: Tensor) -> dict[str, Mean]:
    chosen, rejected = rewards[pairs.chosen], rewards[pairs.rejected]
    return {
        "accuracy": pairs.mean(chosen > rejected),
        "rewards_chosen_mean": pairs.mean(chosen),
        "rewards_rejected_mean": pairs.mean(rejected),
        "rewards_margin": pairs.mean(chosen - rejected),
        "logprobs_chosen_mean": pairs.mean(averages[pairs.chosen]),
        "logprobs_rejected_mean": pairs.mean(averages[pairs.rejected]),
    }
