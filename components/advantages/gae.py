"""Generalised advantage estimation over each sample's trained tokens. A gap between them is not discounted."""

import torch
from torch import Tensor

from pawl.components.losses.base import LossBatch
from pawl.components.recipe.algorithms import GaeSettings


def gae(batch: LossBatch, values: Tensor, token_rewards: Tensor, settings: GaeSettings) -> tuple[Tensor, Tensor]:
    """Advantages and the critic's targets. A sample's own reward comes at its last token."""
    lengths = batch.lengths
    to_go = lengths.cumsum(0)[batch.sample_index] - 1 - torch.arange(len(values), device=values.device)
    following = torch.where(to_go == 0, batch.rewards[batch.sample_index], settings.gamma * values.roll(-1))
    # A row for each distance from the end, so that one pass serves all samples.
    surprises = values.new_zeros(int(lengths.max()), len(lengths))
    surprises[to_go, batch.sample_index] = token_rewards + following - values

    def discounted(lam: Tensor | float) -> Tensor:
        sums = surprises.clone()
        for row in range(1, len(sums)):
            sums[row] += settings.gamma * lam * sums[row - 1]
        return sums[to_go, batch.sample_index]

    alpha = settings.length_alpha
    advantages = discounted(1 - 1 / (alpha * lengths.double()).clamp(min=1) if alpha else settings.lam)
    value_lam = settings.lam if settings.value_lam is None else settings.value_lam
    return advantages, values + (discounted(value_lam) if alpha or value_lam != settings.lam else advantages)
