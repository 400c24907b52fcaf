"""The critic's loss, alone or beside the policy's."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.components.losses.base import Loss, LossBatch, LossOutput, ModelOutput, OverEveryToken, Totals
from pawl.components.records import RETURNS, VALUES, Sample

_LEAST_VARIANCE = 1e-8


@dataclass(frozen=True)
class ValueLoss(OverEveryToken):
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
        figures = {"loss": terms, "vf_clipfrac": worst > errors, "returns_mean": returns, "values_mean": values}
        figures |= {"returns_square": returns.square(), "error_square": errors}
        means = {f"critic/{name}": batch.token_mean(x.detach()) for name, x in figures.items()}
        return LossOutput(batch.token_mean(terms).total / (totals["tokens"] or 1.0), means)


def with_explained_variance(figures: Mapping[str, float]) -> dict[str, float]:
    """A ratio does not add up over microbatches, so it is made last, from the moments that do."""
    result = dict(figures)
    if "critic/returns_square" in result:
        mean = result["critic/returns_mean"]
        total = result.pop("critic/returns_square") - mean * mean
        bias = mean - result["critic/values_mean"]
        unexplained = result.pop("critic/error_square") - bias * bias
        result["critic/explained_var"] = 1 - unexplained / max(total, _LEAST_VARIANCE)
    return result


@dataclass(frozen=True)
class JointLoss:
    """For a policy with a value head, which one backward pass serves."""

    policy: Loss
    value: ValueLoss
    needs_whole_groups = False

    @property
    def outputs(self) -> frozenset[ModelOutput]:
        return self.policy.outputs | self.value.outputs

    def counts(self, sample: Sample) -> Totals:
        return {**self.policy.counts(sample), **self.value.counts(sample)}

    def contributes(self, sample: Sample) -> bool:
        return self.value.contributes(sample)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        policy, value = self.policy(outputs, batch, totals), self.value(outputs, batch, totals)
        return LossOutput(policy.loss + value.loss, {**policy.means, **value.means}, policy.minima, policy.maxima)
