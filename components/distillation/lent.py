"""What an X-Token trainer has of a teacher: its last layer, and the matrix that leads to its vocabulary.

A teacher's logits for a batch would fill any memory or disk. Its last hidden states are some fifty times smaller, and
with that layer they give the same logits.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pawl.components.distillation.projection import Projection
from pawl.components.losses.xtoken_terms import SparseProjection, common_pairs
from pawl.components.models.distribution import finish_logits
from pawl.components.recipe.teachers import TeacherSettings
from pawl.components.records import TEACHER_CHUNKS


class TeachingNames(NamedTuple):
    student_chunks: str  # A column. The others are in `teaching`, with a row for each token that the teacher scored.
    chunks: str
    targets: str
    features: str


def teaching_names(teacher: int) -> TeachingNames:
    return TeachingNames(*(f"{name}.{teacher}" for name in (TEACHER_CHUNKS, "chunks", "targets", "features")))


def to_stored(features: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so its bits pass as integers."""
    return (features.view(torch.int16) if features.dtype == torch.bfloat16 else features).cpu().numpy()


def from_stored(features: np.ndarray) -> Tensor:
    return torch.from_numpy(features).view(torch.bfloat16 if features.dtype == np.int16 else torch.float32)


@dataclass(frozen=True)
class FrozenHead:
    weight: Tensor
    bias: Tensor | None = None
    scale: float = 1.0
    cap: float | None = None

    @property
    def width(self) -> int:
        return len(self.weight)

    def to(self, device: torch.device) -> Self:
        return replace(self, weight=self.weight.to(device), bias=None if self.bias is None else self.bias.to(device))

    def __call__(self, features: Tensor) -> Tensor:
        raw = torch.nn.functional.linear(features.to(self.weight), self.weight, self.bias)
        return finish_logits(raw, self.scale, self.cap)


@dataclass(frozen=True, eq=False)
class LentTeacher:
    index: int
    settings: TeacherSettings
    head: FrozenHead
    matrix: Projection | None  # None if the tokenizer is the student's.
    _projections: dict[int, SparseProjection] = field(default_factory=dict)
    _pairs: dict[tuple[int, bool], Tensor] = field(default_factory=dict)

    def projection(self, width: int) -> SparseProjection:
        """`width` is that of the student's logits."""
        assert self.matrix is not None
        if width not in self._projections:
            arrays, widths = (self.matrix.indices, self.matrix.weights), (width, self.head.width)
            self._projections[width] = SparseProjection.of(*arrays, widths, self.head.weight.device)
        return self._projections[width]

    def pairs(self, width: int, relaxed: bool) -> Tensor:
        assert self.matrix is not None
        if (width, relaxed) not in self._pairs:
            found = common_pairs(self.matrix.indices, self.matrix.weights, (width, self.head.width), relaxed)
            self._pairs[width, relaxed] = torch.as_tensor(found, device=self.head.weight.device)
        return self._pairs[width, relaxed]
