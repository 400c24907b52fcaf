"""X-Token's loss: the cross-entropy, plus each teacher's mean divergence over the chunks of text that both tokenise.

A teacher's logits are computed from its hidden states, a block at a time.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pawl.components.config.teachers import XTokenDivergenceSettings
from pawl.components.distillation import xtoken_terms as maths
from pawl.components.distillation.teacher_head import TeacherHead, from_stored, teacher_output_names
from pawl.components.losses.base import LossBatch, LossOutput, Mean, ModelOutput, TokenMeanLoss, Totals
from pawl.components.models.token_outputs import rows_per_block
from pawl.components.records import Sample

TERMS = ("kl", "l1", "weight")  # For each teacher, at the first token of each chunk.


@dataclass(frozen=True)
class TeacherMix:
    """How several teachers' terms are combined. The fields are the `algorithm` keys of the same names."""

    combine: str = "sum"
    weigh_by: str | None = None
    sharpness: float = 1.0
    scale_by_vocabulary: bool = False


@dataclass(frozen=True)
class _SampleStats:
    """Statistics of one teacher's logits over each whole sample."""

    peaks: Tensor  # [samples, vocabulary]
    scores: dict[str, Tensor]  # [samples] each, higher where the teacher is more confident.


class _View:
    """One teacher's outputs for a microbatch. Chunks are numbered consecutively across the samples."""

    def __init__(self, settings: XTokenDivergenceSettings, teacher: TeacherHead, samples: Sequence[Sample]) -> None:
        self._settings, self.teacher, self._device = settings, teacher, teacher.head.weight.device
        names = teacher_output_names(teacher.index)
        ours = [sample.columns[names.student_chunks][sample.loss_mask].astype(np.int64) for sample in samples]
        counts = np.array([chunks.max(initial=-1) + 1 for chunks in ours])
        self.student_chunks = _numbered_through(ours, counts)
        self._chunks = _numbered_through([sample.teacher_outputs[names.chunks] for sample in samples], counts)
        self._targets = [sample.teacher_outputs[names.targets] for sample in samples]
        features = [sample.teacher_outputs[names.features] for sample in samples]
        self._features = from_stored(np.concatenate([some for some in features if len(some)] or features))
        self.sample_of_chunk = self._indices(np.repeat(np.arange(len(samples)), counts))

    def logits(self, first: int, last: int, starts_only: bool) -> maths.Side:
        """Return the teacher's logits for the chunks from `first` to `last`, both included."""
        rows = np.flatnonzero((self._chunks >= first) & (self._chunks <= last))
        rows = rows[_starts(self._chunks[rows])] if starts_only else rows
        logits = self.teacher.head(self._features[rows]) / self._settings.temperature
        return maths.Side(logits, self._indices(self._chunks[rows] - first))

    def columns(self, chunks: slice, width: int) -> Tensor:
        """Return, for each chunk, the token ids below `width` with the highest logits anywhere in its sample."""
        samples, of_chunk = self.sample_of_chunk[chunks].unique(return_inverse=True)
        peaks = self.stats.peaks[samples, :width]
        return peaks.topk(min(self._settings.vocab_top_k, peaks.shape[1])).indices[of_chunk]

    @cached_property
    def stats(self) -> _SampleStats:
        head, lengths = self.teacher.head, self._indices(np.array([len(targets) for targets in self._targets]))
        owners, targets = torch.repeat_interleave(lengths), self._indices(np.concatenate(self._targets))
        peaks = torch.full((len(lengths), head.width), -torch.inf, device=self._device)
        sums, step = peaks.new_zeros(len(lengths), 3), rows_per_block(head.width, self._device)
        for rows in (slice(start, start + step) for start in range(0, len(targets), step)):
            logits = head(self._features[rows])
            peaks.scatter_reduce_(0, owners[rows, None].expand_as(logits), logits, "amax")
            logprobs = logits.log_softmax(-1)
            scores = logprobs.gather(1, targets[rows, None])[:, 0], (logprobs.exp() * logprobs).sum(-1)
            sums.index_add_(0, owners[rows], torch.stack([*scores, logprobs.amax(-1).exp()], 1))
        means = torch.where(lengths[:, None] > 0, sums / lengths[:, None], -1e9)
        return _SampleStats(peaks, dict(zip(("ce", "entropy", "max_prob"), means.T, strict=True)))

    def _indices(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)


class XTokenReader:
    """The `LogitReader` that gives `TERMS` for each teacher."""

    def __init__(
        self,
        settings: XTokenDivergenceSettings,
        mix: TeacherMix,
        teachers: Sequence[TeacherHead],
        samples: Sequence[Sample],
    ) -> None:
        self._settings, self._mix, self._views = settings, mix, [_View(settings, x, samples) for x in teachers]
        self._compared = self._views[:1] if mix.combine == "mean_logits" else self._views
        self.terms, self.widest_row = len(TERMS) * len(self._compared), max(x.head.width for x in teachers)
        self.may_begin = np.all([_starts(x.student_chunks) | (x.student_chunks < 0) for x in self._views], 0)
        self._weights = self._teacher_weights(len(samples))

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        logits, parts = logits / self._settings.temperature, []
        for view, weights in zip(self._compared, self._weights, strict=True):
            chunks, terms = view.student_chunks[tokens], logits.new_zeros(len(logits), len(TERMS))
            if (chunks >= 0).any():
                starts = torch.as_tensor(np.flatnonzero(_starts(chunks) & (chunks >= 0)), device=logits.device)
                weight = weights[view.sample_of_chunk[chunks[chunks >= 0].min() : chunks.max() + 1]]
                terms = terms.index_copy(0, starts, torch.stack([*self._divergences(view, logits, chunks), weight], 1))
            parts.append(terms)
        return torch.cat(parts, 1)

    def _divergences(self, view: _View, logits: Tensor, chunks: np.ndarray) -> tuple[Tensor, Tensor]:
        settings, teacher = self._settings, view.teacher
        method, reverse = teacher.settings.method or settings.method, settings.direction == "reverse"
        rows = np.flatnonzero((chunks >= 0) & (_starts(chunks) if method == "boundary" else True))
        first, last = int(chunks[rows[0]]), int(chunks[rows[-1]])
        indices, numbers = (torch.as_tensor(x, device=logits.device) for x in (rows, chunks[rows] - first))
        student, span = maths.Side(logits.index_select(0, indices), numbers), slice(first, last + 1)
        if self._mix.combine == "mean_logits":
            kl = maths.direct_kl(student.logits, self._mean_logits(first, last), None, reverse)
            return kl, torch.zeros_like(kl)
        target, width = view.logits(first, last, starts_only=method == "boundary"), logits.shape[1]
        if teacher.matrix is None:
            columns = None if method == "boundary" else view.columns(span, width)
            kl = maths.direct_kl(student.logits, target.logits, columns, reverse)
        elif method == "boundary":
            kl = maths.boundary_kl(student.logits, target.logits, teacher.projection(width), reverse)
        elif method == "projected":
            columns = view.columns(span, teacher.head.width)
            kl = maths.projected_kl(student, target, teacher.projection(width), columns, reverse)
        else:
            pairs = teacher.pairs(width, relaxed=method == "gold_relaxed")
            return maths.gold_terms(student, target, pairs, settings.uncommon_top_k, reverse)
        return kl, torch.zeros_like(kl)

    def _mean_logits(self, first: int, last: int) -> Tensor:
        views = self._views
        width, total = min(x.teacher.head.width for x in views), sum(x.teacher.settings.weight for x in views)
        parts = [x.logits(first, last, False).logits[:, :width] * (x.teacher.settings.weight / total) for x in views]
        return sum(parts[1:], parts[0])

    def _teacher_weights(self, samples: int) -> Tensor:
        """Return [teachers, samples] weights. Each depends only on its sample, so microbatching cannot change it."""
        mix, views, device = self._mix, self._views, self._views[0].teacher.head.weight.device
        if mix.combine == "mean_logits":
            return torch.ones(1, samples, device=device)
        if mix.combine == "best":
            best = torch.stack([view.stats.scores["ce"] for view in views]).argmax(0)
            return (torch.arange(len(views), device=device)[:, None] == best).float()
        if mix.weigh_by:
            weights = (mix.sharpness * torch.stack([x.stats.scores[mix.weigh_by] for x in views])).softmax(0)
        else:
            weights = torch.tensor([[view.teacher.settings.weight] * samples for view in views], device=device)
        sizes = torch.tensor([[math.log(view.teacher.head.width)] for view in views], device=device)
        return weights * sizes / sizes.min() if mix.scale_by_vocabulary else weights


def _numbered_through(chunks: Sequence[np.ndarray], counts: np.ndarray) -> np.ndarray:
    offsets = np.cumsum(counts) - counts
    return np.concatenate([np.where(x < 0, -1, x + offset) for x, offset in zip(chunks, offsets, strict=True)])


def _starts(chunks: np.ndarray) -> np.ndarray:
    return np.diff(chunks, prepend=-2) != 0


@dataclass(frozen=True)
class XTokenLoss(TokenMeanLoss):
    divergence: XTokenDivergenceSettings
    mix: TeacherMix
    ce_coef: float
    balance: bool
    num_teachers: int
    teachers: Sequence[TeacherHead] = ()  # Needed only for reading logits.
    outputs = frozenset[ModelOutput](["logprobs"])

    def counts(self, sample: Sample) -> Totals:
        chunks = {name: sample.columns[name][sample.loss_mask].max(initial=-1) + 1 for name in self._chunk_columns}
        return {**super().counts(sample), **{name: sample.weight * float(x) for name, x in chunks.items()}}

    def reader(self, samples: Sequence[Sample], device: torch.device) -> XTokenReader:
        return XTokenReader(self.divergence, self.mix, self.teachers, samples)

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        nll, scale = -outputs["logprobs"].double(), self.divergence.temperature**2
        means, parts, sizes = {"ce_loss": batch.token_mean(nll)}, [], []
        names, terms = self._chunk_columns, outputs["terms"].split(len(TERMS), 1)
        for index, name in enumerate(names):
            kl, l1, weight = terms[index].unbind(1)
            chunks = batch.columns[name]
            counts = torch.zeros_like(batch.weights).scatter_reduce(0, batch.sample_index, chunks + 1, "amax")
            sums = batch.sample_sum(weight * (kl + l1)) * scale
            parts.append(sums * batch.weights / (totals[name] or 1.0))
            sizes.append(sums.detach() / counts.clamp(min=1))
            metrics = {"kd_loss": (kl + l1) * scale}
            metrics |= {"kl_common": kl, "l1_uncommon": l1} if self._is_gold(index) else {}
            prefix, count = f"teacher_{index}/" if len(names) > 1 else "", (counts * batch.weights).sum()
            means |= {prefix + key: Mean(batch.token_mean(x).total, count) for key, x in metrics.items()}
            means[f"{prefix}teacher_coverage"] = batch.token_mean((chunks >= 0).double())
        divergences = torch.stack(parts).sum(0)
        if self.balance:
            sample_nll, size = batch.sample_mean(nll.detach(), torch.ones_like(nll)), torch.stack(sizes).sum(0).abs()
            divergences = divergences * torch.where(size > 0, sample_nll / size, 1.0)
        return LossOutput(divergences.sum() + self.ce_coef * means["ce_loss"].total / (totals["tokens"] or 1.0), means)

    @property
    def _chunk_columns(self) -> list[str]:
        count = 1 if self.mix.combine == "mean_logits" else self.num_teachers
        return [teacher_output_names(index).student_chunks for index in range(count)]

    def _is_gold(self, index: int) -> bool:
        teacher = self.teachers[index]
        return teacher.matrix is not None and "gold" in (teacher.settings.method or self.divergence.method)
