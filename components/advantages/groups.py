"""Advantages relative to other samples: to those of the same prompt, or by whitening to those of the whole step."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pawl.components.config.algorithms import AdvantageSettings

_STD_EPSILON = 1e-6
_LEAST_VARIANCE = 1e-8  # Keeps whitening from blowing rounding errors up into a signal.


class GroupAdvantages(NamedTuple):
    advantages: Tensor
    baseline: Tensor
    std: Tensor


def grpo_advantages(rewards: Tensor, group_ids: Tensor, settings: AdvantageSettings) -> GroupAdvantages:
    """Return each sample's advantage over the samples with the same group id. A lone sample is its own baseline."""
    rewards = rewards.double()
    if not len(rewards):
        return GroupAdvantages(rewards, rewards, rewards)
    members, present = _group_members(group_ids)
    peers = present
    if settings.baseline == "leave_one_out":
        others = present & (members != torch.arange(len(rewards), device=rewards.device)[:, None])
        peers = torch.where(others.any(1, keepdim=True), others, present)
    baseline, std = _mean_and_std(rewards[members], peers)
    if settings.scale == "group_std":
        _, std = _mean_and_std(rewards[members], present)
    if settings.baseline == "none":
        baseline = torch.zeros_like(rewards)
    advantages = rewards - baseline
    if settings.scale != "none":
        advantages = torch.where(std > 0, advantages / (std + _STD_EPSILON), advantages)
    return GroupAdvantages(advantages, baseline, std)


def gdpo_advantages(
    components: Mapping[str, Tensor],
    group_ids: Tensor,
    settings: AdvantageSettings,
    weights: Mapping[str, Tensor] | None = None,
) -> Tensor:
    """Return GDPO's advantages. Each named reward is normalised separately, so a large one cannot drown the others.

    `weights` has each sample's factor for each reward. Where it is 0, the sample is left out of that reward's baseline.
    """
    parts = [torch.zeros_like(group_ids, dtype=torch.float64) for _ in components]
    for part, (name, rewards) in zip(parts, sorted(components.items()), strict=True):
        factors = weights[name] if weights else torch.ones_like(part)
        applies = factors != 0
        advantages = grpo_advantages(rewards[applies], group_ids[applies], settings).advantages
        part[applies] = settings.weights.get(name, 1.0) * factors[applies] * advantages
    total = torch.stack(parts).sum(0)
    return whiten(total, torch.ones_like(total), correction=1)


def _group_members(group_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return, for each sample, its group's indices padded to the largest group, and a mask of the real ones."""
    _, group, sizes = group_ids.unique(return_inverse=True, return_counts=True)
    by_group = group.argsort(stable=True)
    offsets = torch.arange(int(sizes.max()), device=group_ids.device)
    slots = (sizes.cumsum(0) - sizes)[group, None] + offsets
    return by_group[slots.clamp(max=len(group) - 1)], offsets < sizes[group, None]


def _mean_and_std(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    # Measuring from one of the values makes equal rewards give exactly zero spread, with no rounding to amplify.
    origin = values.masked_fill(~mask, -torch.inf).amax(1)
    shifted = (values - origin[:, None]) * mask
    count = mask.sum(1)
    mean = shifted.sum(1) / count
    variance = ((shifted - mean[:, None]) * mask).square().sum(1) / (count - 1).clamp(min=1)
    return origin + mean, variance.sqrt()


def whiten(values: Tensor, weights: Tensor, correction: int = 0) -> Tensor:
    """Return the values with weighted mean 0 and variance 1, or zeros if they have no weight or no spread.

    A `correction` of 1 uses the sample variance.
    """
    count = weights.sum()
    if not count:
        return torch.zeros_like(values)
    shifted = values - values[weights.argmax()]
    centred = shifted - (shifted * weights).sum() / count
    variance = (centred.square() * weights).sum() / (count - correction).clamp(min=1)
    return centred / variance.clamp(min=_LEAST_VARIANCE).sqrt()
