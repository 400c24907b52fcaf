"""The critic's loss."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.components.losses.base import LossBatch, LossOutput, ModelOutput, TokenMeanLoss, Totals
from pawl.components.records import RETURNS, VALUES

_LEAST_VARIANCE = 1e-8


@dataclass(frozen=True)
class ValueLoss(TokenMeanLoss):
    """Half the squared error of the critic's values, clipped around the old values as in PPO."""

    coef: float
    clip: float | None
    outputs = frozenset[ModelOutput](["values"])

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        values, returns = outputs["values"].double(), batch.columns[RETURNS]
        errors = worst = (values - returns).square()
        if self.clip:
            old = batch.columns[VALUES]
            clipped = (values.clamp(old - self.clip, old + self.clip) - returns).square()
            worst = torch.where(clipped > errors, clipped, errors)
        terms = 0.5 * self.coef * worst
        metrics = {"loss": terms, "vf_clipfrac": worst > errors, "returns_mean": returns, "values_mean": values}
        metrics |= {"returns_square": returns.square(), "error_square": errors}
        means = {f"critic/{name}": batch.token_mean(x.detach()) for name, x in metrics.items()}
        return LossOutput(batch.token_mean(terms).total / (totals["tokens"] or 1.0), means)


def with_explained_variance(metrics: Mapping[str, float]) -> dict[str, float]:
    """Replace the critic's second moments by its explained variance, which cannot be summed over microbatches."""
    result = dict(metrics)
    if "critic/returns_square" in result:
        mean = result["critic/returns_mean"]
        total = result.pop("critic/returns_square") - mean * mean
        bias = mean - result["critic/values_mean"]
        unexplained = result.pop("critic/error_square") - bias * bias
        result["critic/explained_var"] = 1 - unexplained / max(total, _LEAST_VARIANCE)
    return result
