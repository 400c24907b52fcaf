"""Supervised fine-tuning: the mean negative logprob of the trained tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pawl.components.losses.base import LossBatch, LossOutput, ModelOutput, TokenMeanLoss, Totals
from pawl.components.losses.custom import call_custom


@dataclass(frozen=True)
class LikelihoodLoss(TokenMeanLoss):
    function: str | None = None
    outputs = frozenset[ModelOutput](["logprobs"])

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        logprobs = outputs["logprobs"].double()
        terms = -logprobs
        if self.function:
            terms = call_custom("algorithm.loss.function", self.function, {"token": len(logprobs)}, logprobs, batch)
        return LossOutput(batch.token_mean(terms).total / (totals["tokens"] or 1.0))
