"""Advantages that differ from token to token: from a critic's values, or from a teacher's logprobs."""

import torch
from torch import Tensor

from pawl.components.config.algorithms import GaeSettings
from pawl.components.losses.base import LossBatch
from pawl.components.records import TEACHER_CHUNKS, TEACHER_LOGPROBS


def gae(batch: LossBatch, values: Tensor, token_rewards: Tensor, settings: GaeSettings) -> tuple[Tensor, Tensor]:
    """Return each trained token's generalised advantage estimate, and the critic's target.

    A sample's reward arrives at its last token. Untrained tokens between the trained ones add no discount.
    """
    lengths = batch.lengths
    to_go = lengths.cumsum(0)[batch.sample_index] - 1 - torch.arange(len(values), device=values.device)
    following = torch.where(to_go == 0, batch.rewards[batch.sample_index], settings.gamma * values.roll(-1))
    # A row for each distance from the end, so that one pass serves all samples.
    deltas = values.new_zeros(int(lengths.max()), len(lengths))
    deltas[to_go, batch.sample_index] = token_rewards + following - values

    def discounted(lam: Tensor | float) -> Tensor:
        sums = deltas.clone()
        for row in range(1, len(sums)):
            sums[row] += settings.gamma * lam * sums[row - 1]
        return sums[to_go, batch.sample_index]

    alpha = settings.length_alpha
    advantages = discounted(1 - 1 / (alpha * lengths.double()).clamp(min=1) if alpha else settings.lam)
    value_lam = settings.lam if settings.value_lam is None else settings.value_lam
    return advantages, values + (discounted(value_lam) if alpha or value_lam != settings.lam else advantages)


def opd_advantages(batch: LossBatch, student: Tensor) -> Tensor:
    """Return the teacher's logprob minus the student's for each token, or 0 where the teacher scored nothing.

    Across tokenizers a chunk of text is one action, so each of its tokens gets the whole chunk's difference.
    """
    chunks = batch.columns[TEACHER_CHUNKS].long()
    gaps = torch.where(chunks >= 0, batch.columns[TEACHER_LOGPROBS] - student, 0.0)
    # A sample has no more chunks than tokens, so adding its first token's index makes its chunk numbers unique.
    slots = (batch.lengths.cumsum(0) - batch.lengths)[batch.sample_index] + chunks.clamp(min=0)
    return torch.zeros_like(gaps).index_add(0, slots, gaps)[slots] * (chunks >= 0)
