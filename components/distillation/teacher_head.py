"""What an X-Token trainer holds of a teacher: its output layer, and the projection matrix to its vocabulary.

A batch of teacher logits would fill any memory or disk. The last hidden states are some fifty times smaller, and the
output layer turns them into the same logits.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pawl.components.config.teachers import TeacherSettings
from pawl.components.distillation.projection import Projection
from pawl.components.distillation.xtoken_terms import SparseProjection, common_pairs
from pawl.components.kernels.distribution import finish_logits
from pawl.components.records import TEACHER_CHUNKS


class TeacherOutputNames(NamedTuple):
    """The names under which a sample stores one X-Token teacher's outputs."""

    student_chunks: str  # A column. The others are in `teacher_outputs`, with a row per token that the teacher scored.
    chunks: str
    targets: str
    features: str


def teacher_output_names(teacher: int) -> TeacherOutputNames:
    return TeacherOutputNames(*(f"{name}.{teacher}" for name in (TEACHER_CHUNKS, "chunks", "targets", "features")))


def to_stored(features: Tensor) -> np.ndarray:
    """Convert hidden states to NumPy. It has no bfloat16, so those bits are stored as integers."""
    return (features.view(torch.int16) if features.dtype == torch.bfloat16 else features).cpu().numpy()


def from_stored(features: np.ndarray) -> Tensor:
    return torch.from_numpy(features).view(torch.bfloat16 if features.dtype == np.int16 else torch.float32)


@dataclass(frozen=True)
class FrozenHead:
    """A teacher's output layer, with the scale and the soft cap that its model applies to logits."""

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
class TeacherHead:
    index: int
    settings: TeacherSettings
    head: FrozenHead
    matrix: Projection | None  # None if the tokenizer is the student's.
    _projections: dict[int, SparseProjection] = field(default_factory=dict)
    _pairs: dict[tuple[int, bool], Tensor] = field(default_factory=dict)

    def projection(self, width: int) -> SparseProjection:
        """Return the matrix on the trainer's device. `width` is the width of the student's logits."""
        assert self.matrix is not None
        if width not in self._projections:
            arrays, widths = (self.matrix.indices, self.matrix.weights), (width, self.head.width)
            self._projections[width] = SparseProjection.of(*arrays, widths, self.head.weight.device)
        return self._projections[width]

    def pairs(self, width: int, relaxed: bool) -> Tensor:
        """Return the `common_pairs` of the gold loss on the trainer's device."""
        assert self.matrix is not None
        if (width, relaxed) not in self._pairs:
            found = common_pairs(self.matrix.indices, self.matrix.weights, (width, self.head.width), relaxed)
            self._pairs[width, relaxed] = torch.as_tensor(found, device=self.head.weight.device)
        return self._pairs[width, relaxed]
