"""Supervised fine-tuning: the mean negative logprob of the trained tokens."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from pawl.components.losses.base import LossBatch, LossOutput, ModelOutput, Totals
from pawl.components.own_maths import call_own
from pawl.components.records import Sample


@dataclass(frozen=True)
class LikelihoodLoss:
    function: str | None = None
    outputs = frozenset[ModelOutput](["logprobs"])
    needs_whole_groups = False

    def counts(self, sample: Sample) -> Totals:
        return {"tokens": sample.weight * sample.num_trained}

    def contributes(self, sample: Sample) -> bool:
        return bool(sample.weight and sample.num_trained)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        logprobs = outputs["logprobs"].double()
        terms = -logprobs
        if self.function:
            terms = call_own("algorithm.loss.function", self.function, {"token": len(logprobs)}, logprobs, batch)
        return LossOutput(batch.token_mean(terms).total / (totals["tokens"] or 1.0))
