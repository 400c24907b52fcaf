"""The divergences between a student's and a teacher's predictions for the same chunks of text. Pure functions."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pawl.components.losses.top_k import LEAST_LOGPROB

_NEMO_EPSILON = 1e-10
_RELAXED_WEIGHT = 0.6


class Side(NamedTuple):
    """One model's logits [rows, vocabulary] after temperature, and each row's chunk number, rising from 0."""

    logits: Tensor
    chunks: Tensor

    def mean(self, values: Tensor) -> Tensor:
        """Average [rows, width] values within each chunk, giving [chunks, width]."""
        sizes = self.chunks.bincount()
        return values.new_zeros(len(sizes), values.shape[1]).index_add(0, self.chunks, values) / sizes[:, None]


@dataclass(frozen=True)
class SparseProjection:
    """The entries of the matrix from the student's tokens to the teacher's."""

    students: Tensor
    teachers: Tensor
    weights: Tensor
    reached: Tensor  # [teacher's vocabulary]: whether any entry leads there.

    @classmethod
    def of(cls, indices: np.ndarray, weights: np.ndarray, widths: tuple[int, int], device: torch.device) -> Self:
        """Build the matrix for the `widths` of the two models' logits, which may differ from the tokenizers' sizes."""
        rows, slots = np.nonzero(((indices >= 0) & (indices < widths[1]) & (weights > 0))[: widths[0]])
        columns = indices[rows, slots].astype(np.int64)
        arrays = rows, columns, weights[rows, slots], np.bincount(columns, minlength=widths[1]) > 0
        return cls(*(torch.as_tensor(array, device=device) for array in arrays))

    def __call__(self, probabilities: Tensor) -> Tensor:
        parts = probabilities.T.index_select(0, self.students) * self.weights[:, None]
        return parts.new_zeros(len(self.reached), len(probabilities)).index_add(0, self.teachers, parts).T


def common_pairs(indices: np.ndarray, weights: np.ndarray, widths: tuple[int, int], relaxed: bool) -> np.ndarray:
    """Return [2, pairs]: the student's and the teacher's token ids that the gold loss treats as the same."""
    indices, weights = indices[: widths[0]], np.where(indices >= 0, weights, 0)[: widths[0]]
    heaviest, weight = indices[np.arange(len(indices)), weights.argmax(1)], weights.max(1)
    is_paired = weight >= np.float32(_RELAXED_WEIGHT) if relaxed else (weight == 1) & (indices[:, 1:2] < 0).all(1)
    claims = np.flatnonzero(is_paired & (heaviest < widths[1]))
    claims = claims[np.argsort(-weight[claims], kind="stable")]
    winners = claims[np.unique(heaviest[claims], return_index=True)[1]]
    return np.stack([winners, heaviest[winners]]).astype(np.int64)


def kl(student: Tensor, teacher: Tensor, reverse: bool) -> Tensor:
    """Return KL(teacher, student), or its reverse, for each row of logprobs."""
    teacher = teacher.clamp(min=LEAST_LOGPROB)
    first, second = (student, teacher) if reverse else (teacher, student)
    return (first.exp() * (first - second)).sum(-1)


def direct_kl(student: Tensor, teacher: Tensor, columns: Tensor | None, reverse: bool) -> Tensor:
    """Return the KL within one tokenizer: over the vocabulary without padding, or over each row's `columns`."""
    width = min(student.shape[1], teacher.shape[1])
    both = (logits[:, :width] if columns is None else logits.gather(1, columns) for logits in (student, teacher))
    student, teacher = (logits.log_softmax(-1) for logits in both)
    return kl(student, teacher, reverse)


def boundary_kl(student: Tensor, teacher: Tensor, projection: SparseProjection, reverse: bool) -> Tensor:
    """Return the KL at the start of each chunk, where both models have read the same text.

    The teacher is restricted to the tokens that the projection reaches, and a row is weighted by its mass on them.
    """
    known = teacher.log_softmax(-1)[:, projection.reached]
    mass = known.logsumexp(-1, keepdim=True).clamp(min=LEAST_LOGPROB)
    projected = projection(student.softmax(-1))[:, projection.reached].clamp(min=1e-30)
    if reverse:  # Otherwise the student could lower the loss with tokens that project to nothing.
        projected = projected / projected.sum(-1, keepdim=True)
    return mass[:, 0].exp() * kl(projected.log(), known - mass, reverse)


def projected_kl(student: Side, teacher: Side, projection: SparseProjection, columns: Tensor, reverse: bool) -> Tensor:
    """Return NeMo RL's projected KL for each chunk. `columns` [chunks, k] are the teacher's tokens to compare on."""
    target = teacher.mean(teacher.logits.gather(1, columns[teacher.chunks]).log_softmax(-1))
    projected = student.mean(projection(student.logits.softmax(-1)).gather(1, columns[student.chunks]))
    return kl((projected / (projected.sum(-1, keepdim=True) + _NEMO_EPSILON) + _NEMO_EPSILON).log(), target, reverse)


def gold_terms(student: Side, teacher: Side, pairs: Tensor, top_k: int, reverse: bool) -> tuple[Tensor, Tensor]:
    """Return NeMo RL's gold terms: the KL on paired tokens, and the L1 distance of the others' sorted probabilities."""
    logprobs = [side.mean(side.logits.log_softmax(-1)) for side in (student, teacher)]
    count = min(top_k, *(x.shape[1] - pairs.shape[1] for x in logprobs))
    ours, other = (x.exp().index_fill(1, ids, -1).topk(count).values for x, ids in zip(logprobs, pairs, strict=True))
    common = kl(logprobs[0].index_select(1, pairs[0]), logprobs[1].index_select(1, pairs[1]), reverse)
    return common, (ours - other).abs().sum(-1)
