"""The advantage of on-policy distillation: how much likelier the teacher finds a token than the student did."""

import torch
from torch import Tensor

from pawl.components.losses.base import LossBatch
from pawl.components.records import TEACHER_CHUNKS, TEACHER_LOGPROBS


def opd_advantages(batch: LossBatch, student: Tensor) -> Tensor:
    """Across tokenizers a chunk is one action, so each of its tokens gets the whole chunk's gap. Other tokens get 0."""
    chunks = batch.columns[TEACHER_CHUNKS].long()
    gaps = torch.where(chunks >= 0, batch.columns[TEACHER_LOGPROBS] - student, 0.0)
    # A sample has no more chunks than tokens, so its numbers fit into its own stretch.
    slots = (batch.lengths.cumsum(0) - batch.lengths)[batch.sample_index] + chunks.clamp(min=0)
    return torch.zeros_like(gaps).index_add(0, slots, gaps)[slots] * (chunks >= 0)
