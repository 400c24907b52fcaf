"""KTO's loss, on answers that are each desirable (reward 1) or undesirable (reward 0)."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pawl.components.losses.base import LossBatch, LossOutput, Mean, ModelOutput, Totals
from pawl.components.records import OLD_LOGPROBS, REFERENCE_LOGPROBS, Sample


@dataclass(frozen=True)
class KtoLoss:
    """The mean over answers of a sigmoid of each one's log-ratio, less a reference point that has no gradient.

    The point is the mean log-ratio of the mismatched samples, which have weight 0. It reaches each microbatch through
    `totals`, so it covers the whole update. Without such samples it is 0.
    """

    beta: float = 0.1
    desirable_weight: float = 1.0
    undesirable_weight: float = 1.0
    outputs = frozenset[ModelOutput](["logprobs"])
    needs_whole_groups = False

    def counts(self, sample: Sample) -> Totals:
        if sample.weight:
            return {"answers": sample.weight, "desirable" if sample.grade.reward else "undesirable": sample.weight}
        gaps = sample.columns[OLD_LOGPROBS].astype(np.float64) - sample.columns[REFERENCE_LOGPROBS]
        return {"mismatched": 1.0, "mismatched_log_ratio": float(gaps[sample.loss_mask].sum())}

    def contributes(self, sample: Sample) -> bool:
        return bool(sample.weight)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        def mean(values: Tensor, among: Tensor | float = 1.0) -> Mean:
            return Mean((values * batch.weights * among).sum(), (batch.weights * among).sum())

        logprobs, is_desirable = outputs["logprobs"].double(), batch.rewards > 0
        kl = max(totals.get("mismatched_log_ratio", 0.0) / totals.get("mismatched", 1.0), 0.0)
        log_ratios = batch.sample_sum(logprobs - batch.columns[REFERENCE_LOGPROBS])
        gains = torch.where(is_desirable, log_ratios - kl, kl - log_ratios)
        terms = torch.sigmoid(-self.beta * gains)
        terms = torch.where(is_desirable, self.desirable_weight * terms, self.undesirable_weight * terms)
        means = {"preference_loss": mean(terms), "accuracy": mean(gains > 0), "kl": mean(torch.full_like(gains, kl))}
        for label, among in (("desirable", is_desirable), ("undesirable", ~is_desirable)):
            if label in totals:  # A mean over no answers would be reported as 0.
                means[f"rewards_{label}_mean"] = mean(self.beta * log_ratios, among)
                means[f"logprobs_{label}_mean"] = mean(batch.sample_sum(logprobs), among)
        return LossOutput(means["preference_loss"].total / (totals["answers"] or 1.0), means)


def with_margin(metrics: dict[str, float]) -> dict[str, float]:
    """Add the lead of the desirable answers' mean reward, if the metrics are KTO's and cover both labels."""
    if "rewards_desirable_mean" not in metrics or "rewards_undesirable_mean" not in metrics:
        return metrics
    return metrics | {"rewards_margin": metrics["rewards_desirable_mean"] - metrics["rewards_undesirable_mean"]}
