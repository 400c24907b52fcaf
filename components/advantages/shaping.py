"""What happens to graded samples before their advantages are estimated."""

import torch
from torch import Tensor

from pawl.components.losses.base import LossBatch
from pawl.components.recipe.algorithms import ShapingSettings
from pawl.components.records import OLD_LOGPROBS, SAMPLER_LOGPROBS


def shape_rewards(
    rewards: Tensor, lengths: Tensor, truncated: Tensor, settings: ShapingSettings, max_new_tokens: int
) -> Tensor:
    if settings.scale_to:
        (low, high), (new_low, new_high) = settings.scale_from, settings.scale_to
        rewards = new_low + (rewards.clamp(low, high) - low) / (high - low) * (new_high - new_low)
    size = rewards.abs() if settings.truncated_negative == "lower" else rewards
    rewards = torch.where(truncated, rewards - (1 - settings.truncated_factor) * size, rewards)
    if buffer := settings.overlong_buffer:
        excess = lengths.double() - ((settings.overlong_limit or max_new_tokens) - buffer)
        rewards = rewards - settings.overlong_penalty * excess.clamp(min=0) / buffer
    return rewards


def prob_errors(batch: LossBatch) -> Tensor:
    """For each sample, the mean factor by which sampler and trainer disagree on a token's probability."""
    gaps = (batch.columns[SAMPLER_LOGPROBS] - batch.columns[OLD_LOGPROBS]).abs()
    return batch.sample_mean(gaps.nan_to_num(posinf=0).exp(), gaps.isfinite())  # Without what the filter removed.
