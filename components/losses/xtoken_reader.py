"""X-Token's terms for a microbatch. A teacher's logits are made from its last hidden states, a block at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pawl.components.distillation.lent import LentTeacher, from_stored, teaching_names
from pawl.components.losses import xtoken_terms as maths
from pawl.components.models.token_outputs import rows_per_block
from pawl.components.recipe.algorithms import XTokenSettings
from pawl.components.records import Sample

TERMS = ("kl", "l1", "weight")  # For each teacher, at the first token of each chunk.


@dataclass(frozen=True)
class _Survey:
    """Of one teacher's logits over each whole sample."""

    peaks: Tensor  # [samples, vocabulary]
    scores: dict[str, Tensor]  # [samples] each, and higher where it is surer.


class _View:
    """One teacher's part in a microbatch. Chunks are numbered through all the samples."""

    def __init__(self, settings: XTokenSettings, lent: LentTeacher, samples: Sequence[Sample]) -> None:
        self._settings, self.lent, self._device = settings, lent, lent.head.weight.device
        names = teaching_names(lent.index)
        own = [sample.columns[names.student_chunks][sample.loss_mask].astype(np.int64) for sample in samples]
        counts = np.array([chunks.max(initial=-1) + 1 for chunks in own])
        self.student_chunks = _numbered_through(own, counts)
        self._chunks = _numbered_through([sample.teaching[names.chunks] for sample in samples], counts)
        self._targets = [sample.teaching[names.targets] for sample in samples]
        features = [sample.teaching[names.features] for sample in samples]
        self._features = from_stored(np.concatenate([some for some in features if len(some)] or features))
        self.sample_of_chunk = self._indices(np.repeat(np.arange(len(samples)), counts))

    def logits(self, first: int, last: int, starts_only: bool) -> maths.Side:
        """For these chunks, both included."""
        rows = np.flatnonzero((self._chunks >= first) & (self._chunks <= last))
        rows = rows[_starts(self._chunks[rows])] if starts_only else rows
        logits = self.lent.head(self._features[rows]) / self._settings.divergence.temperature
        return maths.Side(logits, self._indices(self._chunks[rows] - first))

    def columns(self, chunks: slice, width: int) -> Tensor:
        """For each chunk, the tokens below `width` with the highest logits anywhere in its sample."""
        samples, of_chunk = self.sample_of_chunk[chunks].unique(return_inverse=True)
        peaks = self.survey.peaks[samples, :width]
        return peaks.topk(min(self._settings.divergence.vocab_top_k, peaks.shape[1])).indices[of_chunk]

    @cached_property
    def survey(self) -> _Survey:
        head, lengths = self.lent.head, self._indices(np.array([len(targets) for targets in self._targets]))
        owners, targets = torch.repeat_interleave(lengths), self._indices(np.concatenate(self._targets))
        peaks = torch.full((len(lengths), head.width), -torch.inf, device=self._device)
        sums, step = peaks.new_zeros(len(lengths), 3), rows_per_block(head.width, self._device)
        for rows in (slice(start, start + step) for start in range(0, len(targets), step)):
            logits = head(self._features[rows])
            peaks.scatter_reduce_(0, owners[rows, None].expand_as(logits), logits, "amax")
            logprobs = logits.log_softmax(-1)
            figures = logprobs.gather(1, targets[rows, None])[:, 0], (logprobs.exp() * logprobs).sum(-1)
            sums.index_add_(0, owners[rows], torch.stack([*figures, logprobs.amax(-1).exp()], 1))
        means = torch.where(lengths[:, None] > 0, sums / lengths[:, None], -1e9)
        return _Survey(peaks, dict(zip(("ce", "entropy", "max_prob"), means.T, strict=True)))

    def _indices(self, values: np.ndarray) -> Tensor:
        return torch.as_tensor(values, dtype=torch.int64, device=self._device)


class XTokenReader:
    def __init__(self, settings: XTokenSettings, teachers: Sequence[LentTeacher], samples: Sequence[Sample]) -> None:
        self._settings, self._views = settings, [_View(settings, teacher, samples) for teacher in teachers]
        self._compared = self._views[:1] if settings.combine == "mean_logits" else self._views
        self.terms, self.widest_row = len(TERMS) * len(self._compared), max(x.head.width for x in teachers)
        self.may_begin = np.all([_starts(x.student_chunks) | (x.student_chunks < 0) for x in self._views], 0)
        self._weights = self._teacher_weights(len(samples))

    def __call__(self, logits: Tensor, tokens: slice) -> Tensor:
        logits, parts = logits / self._settings.divergence.temperature, []
        for view, weights in zip(self._compared, self._weights, strict=True):
            chunks, terms = view.student_chunks[tokens], logits.new_zeros(len(logits), len(TERMS))
            if (chunks >= 0).any():
                starts = torch.as_tensor(np.flatnonzero(_starts(chunks) & (chunks >= 0)), device=logits.device)
                weight = weights[view.sample_of_chunk[chunks[chunks >= 0].min() : chunks.max() + 1]]
                terms = terms.index_copy(0, starts, torch.stack([*self._divergences(view, logits, chunks), weight], 1))
            parts.append(terms)
        return torch.cat(parts, 1)

    def _divergences(self, view: _View, logits: Tensor, chunks: np.ndarray) -> tuple[Tensor, Tensor]:
        settings, lent = self._settings.divergence, view.lent
        method, reverse = lent.settings.method or settings.method, settings.direction == "reverse"
        rows = np.flatnonzero((chunks >= 0) & (_starts(chunks) if method == "boundary" else True))
        first, last = int(chunks[rows[0]]), int(chunks[rows[-1]])
        own = (torch.as_tensor(x, device=logits.device) for x in (rows, chunks[rows] - first))
        student, span = maths.Side(logits.index_select(0, next(own)), next(own)), slice(first, last + 1)
        if self._settings.combine == "mean_logits":
            kl = maths.direct_kl(student.logits, self._mean_logits(first, last), None, reverse)
            return kl, torch.zeros_like(kl)
        teacher, width = view.logits(first, last, starts_only=method == "boundary"), logits.shape[1]
        if lent.matrix is None:
            columns = None if method == "boundary" else view.columns(span, width)
            kl = maths.direct_kl(student.logits, teacher.logits, columns, reverse)
        elif method == "boundary":
            kl = maths.boundary_kl(student.logits, teacher.logits, lent.projection(width), reverse)
        elif method == "projected":
            kl = maths.projected_kl(
                student, teacher, lent.projection(width), view.columns(span, lent.head.width), reverse
            )
        else:
            pairs = lent.pairs(width, relaxed=method == "gold_relaxed")
            return maths.gold_terms(student, teacher, pairs, settings.uncommon_top_k, reverse)
        return kl, torch.zeros_like(kl)

    def _mean_logits(self, first: int, last: int) -> Tensor:
        width, total = min(x.lent.head.width for x in self._views), sum(x.lent.settings.weight for x in self._views)
        parts = [x.logits(first, last, False).logits[:, :width] * (x.lent.settings.weight / total) for x in self._views]
        return sum(parts[1:], parts[0])

    def _teacher_weights(self, samples: int) -> Tensor:
        """[teachers, samples]. They are decided by sample, so that the microbatches make no difference."""
        settings, views, device = self._settings, self._views, self._views[0].lent.head.weight.device
        if settings.combine == "mean_logits":
            return torch.ones(1, samples, device=device)
        if settings.combine == "best":
            best = torch.stack([view.survey.scores["ce"] for view in views]).argmax(0)
            return (torch.arange(len(views), device=device)[:, None] == best).float()
        if settings.weigh_by:
            weights = (settings.sharpness * torch.stack([x.survey.scores[settings.weigh_by] for x in views])).softmax(0)
        else:
            weights = torch.tensor([[view.lent.settings.weight] * samples for view in views], device=device)
        sizes = torch.tensor([[math.log(view.lent.head.width)] for view in views], device=device)
        return weights * sizes / sizes.min() if settings.scale_by_vocabulary else weights


def _numbered_through(chunks: Sequence[np.ndarray], counts: np.ndarray) -> np.ndarray:
    offsets = np.cumsum(counts) - counts
    return np.concatenate([np.where(x < 0, -1, x + offset) for x, offset in zip(chunks, offsets, strict=True)])


def _starts(chunks: np.ndarray) -> np.ndarray:
    return np.diff(chunks, prepend=-2) != 0
