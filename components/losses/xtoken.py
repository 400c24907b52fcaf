"""X-Token: cross-entropy, and for each teacher a mean over the chunks of text that it shares with the student."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.components.distillation.lent import LentTeacher, teaching_names
from pawl.components.losses.base import LossBatch, LossOutput, Mean, ModelOutput, OverEveryToken, Totals
from pawl.components.losses.xtoken_reader import TERMS, XTokenReader
from pawl.components.recipe.algorithms import XTokenSettings
from pawl.components.records import Sample


@dataclass(frozen=True)
class XTokenLoss(OverEveryToken):
    settings: XTokenSettings
    num_teachers: int
    teachers: Sequence[LentTeacher] = ()  # Needed only for reading logits.
    outputs = frozenset[ModelOutput](["logprobs"])

    def counts(self, sample: Sample) -> Totals:
        chunks = {name: sample.columns[name][sample.loss_mask].max(initial=-1) + 1 for name in self._chunk_columns}
        return {**super().counts(sample), **{name: sample.weight * float(x) for name, x in chunks.items()}}

    def reader(self, samples: Sequence[Sample], device: torch.device) -> XTokenReader:
        return XTokenReader(self.settings, self.teachers, samples)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        settings, surprise = self.settings, -outputs["logprobs"].double()
        means, shares, sizes = {"ce_loss": batch.token_mean(surprise)}, [], []
        for index, (name, terms) in enumerate(
            zip(self._chunk_columns, outputs["terms"].split(len(TERMS), 1), strict=True)
        ):
            kl, l1, weight = terms.unbind(1)
            chunks = batch.columns[name]
            counts = torch.zeros_like(batch.weights).scatter_reduce(0, batch.sample_index, chunks + 1, "amax")
            sums = batch.sample_sum(weight * (kl + l1)) * settings.divergence.temperature**2
            shares.append(sums * batch.weights / (totals[name] or 1.0))
            sizes.append(sums.detach() / counts.clamp(min=1))
            figures = {"kd_loss": (kl + l1) * settings.divergence.temperature**2}
            figures |= {"kl_common": kl, "l1_uncommon": l1} if self._is_gold(index) else {}
            prefix, count = f"teacher_{index}/" * (len(self._chunk_columns) > 1), (counts * batch.weights).sum()
            means |= {prefix + key: Mean(batch.token_mean(x).total, count) for key, x in figures.items()}
            means[f"{prefix}teacher_coverage"] = batch.token_mean((chunks >= 0).double())
        divergences = torch.stack(shares).sum(0)
        if settings.balance:
            own, size = batch.sample_mean(surprise.detach(), torch.ones_like(surprise)), torch.stack(sizes).sum(0).abs()
            divergences = divergences * torch.where(size > 0, own / size, 1.0)
        return LossOutput(
            divergences.sum() + settings.ce_coef * means["ce_loss"].total / (totals["tokens"] or 1.0), means
        )

    @property
    def _chunk_columns(self) -> list[str]:
        count = 1 if self.settings.combine == "mean_logits" else self.num_teachers
        return [teaching_names(index).student_chunks for index in range(count)]

    def _is_gold(self, index: int) -> bool:
        teacher = self.teachers[index]
        return teacher.matrix is not None and "gold" in (teacher.settings.method or self.settings.divergence.method)
