"""Distillation from a teacher's likeliest tokens, added to another loss."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from pawl.components.config.teachers import TopKSettings
from pawl.components.losses.base import Loss, LossBatch, LossOutput, ModelOutput, Totals
from pawl.components.records import Sample

# Keys of `Sample.teacher_outputs`. Each trained token has k ids, and their logprobs followed by that of all the others.
TOP_IDS, TOP_LOGPROBS = "top_ids", "top_logprobs"
LEAST_LOGPROB = -100.0  # A floor for teachers. Without it, a token that one rules out would have an infinite cost.
_ABSENT = -1e9  # Minus infinity would give a NaN gradient where no token is left.


def with_remainder(logprobs: Tensor, ids: Tensor) -> Tensor:
    """Return [rows, k + 1]: the logprobs of the k `ids`, then the logprob of all other tokens together.

    The others are summed directly, because where a model is confident, 1 minus the top k is only rounding error.
    """
    return torch.cat([logprobs.gather(1, ids), logprobs.scatter(1, ids, _ABSENT).logsumexp(1, keepdim=True)], 1)


def top_k_divergences(logits: Tensor, ids: Tensor, teacher: Tensor, outside: str) -> Tensor:
    """Return [rows, 2]: the forward and the reverse KL. `teacher` has the form that `with_remainder` returns."""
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
    """The `LogitReader` whose two terms are the forward and the reverse KL to the teacher's top k."""

    terms, widest_row = 2, 0

    def __init__(self, settings: TopKSettings, samples: Sequence[Sample]) -> None:
        self._settings = settings
        self._ids, self._logprobs = (
            torch.from_numpy(np.concatenate([sample.teacher_outputs[name] for sample in samples if sample.num_trained]))
            for name in (TOP_IDS, TOP_LOGPROBS)
        )
        self.may_begin = np.ones(len(self._ids), dtype=bool)

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        ids, teacher = self._ids[tokens].to(logits.device).long(), self._logprobs[tokens].to(logits.device)
        temperature = self._settings.temperature
        scaled = logits if temperature == 1 else logits / temperature
        return top_k_divergences(scaled, ids, teacher, self._settings.outside)


@dataclass(frozen=True)
class TopKLoss:
    """The top-k divergence plus `other`: the cross-entropy on a dataset, or the policy loss on sampled text."""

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
        weight = {"forward": 1.0, "reverse": 0.0, "mixed": settings.forward_weight}[settings.direction]
        divergence = (weight * forward + (1 - weight) * reverse) * settings.temperature**2
        metrics = {"kd_loss": divergence, "forward_kl": forward, "reverse_kl": reverse}
        if self.reports_ce:
            metrics["ce_loss"] = -outputs["logprobs"].double()
        means = {name: batch.token_mean(values) for name, values in metrics.items()}
        loss = means["kd_loss"].total / (totals["tokens"] or 1.0) + self.other_coef * other.loss
        return replace(other, loss=loss, means={**other.means, **means})
