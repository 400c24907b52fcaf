"""Importance weights for tokens sampled from a distribution that is not quite the trainer's."""

import torch
from torch import Tensor

from pawl.components.losses.base import LossBatch
from pawl.components.recipe.algorithms import LossSettings


def sampler_weights(gap: Tensor, live: Tensor, batch: LossBatch, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """Per token: the weight for `gap = log trainer - log sampler`, and whether it was out of bounds."""
    correction = settings.correction
    sample_gap = batch.sample_mean(gap, live)[batch.sample_index]
    if settings.ratio == "sequence":
        product = correction.sequence_weight == "product"
        gap = batch.sample_sum(gap * live)[batch.sample_index] if product else sample_gap
    weights = gap.exp().nan_to_num(nan=0.0, posinf=0.0)
    low, high = correction.low or 0.0, correction.high or torch.inf
    judged = sample_gap.exp() if correction.type == "seq-mask-tis" else weights
    outside = (judged < low) | (judged > high)
    return (weights.clamp(low, high) if correction.type == "tis" else weights * ~outside), outside
