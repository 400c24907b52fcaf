"""Distillation from a teacher's likeliest tokens, added to another loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pawl.components.losses.base import Loss, LossBatch, LossOutput, ModelOutput, Totals
from pawl.components.recipe.teachers import TopKSettings
from pawl.components.records import Sample

# In a sample's `teaching`, for each trained token: k ids, and their logprobs followed by that of all other tokens.
TOP_IDS, TOP_LOGPROBS = "top_ids", "top_logprobs"
LEAST_LOGPROB = -100.0  # Of a teacher. Without a floor, what it rules out would cost the student infinitely much.
_ABSENT = -1e9  # Minus infinity would give a NaN gradient where no token is left.


def with_remainder(logprobs: Tensor, ids: Tensor) -> Tensor:
    """[rows, k + 1]. The rest is summed, since 1 less the k is only rounding error where a model is sure."""
    return torch.cat([logprobs.gather(1, ids), logprobs.scatter(1, ids, _ABSENT).logsumexp(1, keepdim=True)], 1)


def top_k_divergences(logits: Tensor, ids: Tensor, teacher: Tensor, outside: str) -> Tensor:
    """[rows, 2]: forward and reverse. `teacher` is as `with_remainder` gives it."""
    teacher, beyond = teacher.double(), logits.new_zeros(())
    if outside == "bucket":
        outcomes = min(ids.shape[1] + 1, logits.shape[1])  # With no token left, the rest is the teacher's padding.
        student, teacher = with_remainder(logits.log_softmax(-1), ids).double()[:, :outcomes], teacher[:, :outcomes]
    elif outside == "ignore":
        student, teacher = logits.gather(1, ids).double().log_softmax(-1), teacher[:, :-1].log_softmax(-1)
    else:
        whole = logits.log_softmax(-1)
        student, teacher = whole.gather(1, ids).double(), teacher[:, :-1].log_softmax(-1)
        beyond = (whole.exp() * (whole - LEAST_LOGPROB)).scatter(1, ids, 0.0).sum(-1)
    gap = teacher - student
    return torch.stack([(teacher.exp() * gap).sum(-1), beyond - (student.exp() * gap).sum(-1)], 1)


class TopKReader:
    terms, widest_row = 2, 0

    def __init__(self, settings: TopKSettings, samples: Sequence[Sample]) -> None:
        self._settings = settings
        self._ids, self._logprobs = (
            torch.from_numpy(np.concatenate([sample.teaching[name] for sample in samples if sample.num_trained]))
            for name in (TOP_IDS, TOP_LOGPROBS)
        )
        self.may_begin = np.ones(len(self._ids), dtype=bool)

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        ids, teacher = self._ids[tokens].to(logits.device).long(), self._logprobs[tokens].to(logits.device)
        temperature = self._settings.temperature
        return top_k_divergences(
            logits if temperature == 1 else logits / temperature, ids, teacher, self._settings.outside
        )


@dataclass(frozen=True)
class TopKLoss:
    """`other` is the cross-entropy on a dataset, or on the student's own samples the policy's loss."""

    settings: TopKSettings
    other: Loss
    other_coef: float = 1.0
    reports_ce: bool = False
    needs_whole_groups = False

    @property
    def outputs(self) -> frozenset[ModelOutput]:
        return self.other.outputs

    def counts(self, sample: Sample) -> Totals:
        return self.other.counts(sample)

    def contributes(self, sample: Sample) -> bool:
        return bool(sample.weight and sample.num_trained)

    def reader(self, samples: Sequence[Sample], device: torch.device) -> TopKReader:
        return TopKReader(self.settings, samples)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        settings, other = self.settings, self.other(outputs, batch, totals)
        forward, reverse = outputs["terms"].unbind(1)
        share = {"forward": 1.0, "reverse": 0.0, "mixed": settings.forward_weight}[settings.direction]
        divergence = (share * forward + (1 - share) * reverse) * settings.temperature**2
        figures = {"kd_loss": divergence, "forward_kl": forward, "reverse_kl": reverse}
        figures |= {"ce_loss": -outputs["logprobs"].double()} if self.reports_ce else {}
        means = {name: batch.token_mean(values) for name, values in figures.items()}
        loss = means["kd_loss"].total / (totals["tokens"] or 1.0) + self.other_coef * other.loss
        return replace(other, loss=loss, means={**other.means, **means})
