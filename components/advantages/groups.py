"""Advantages relative to the other samples of the same prompt."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from pawl.components.advantages.whitening import whiten
from pawl.components.recipe.algorithms import AdvantageSettings

_STD_EPSILON = 1e-6


class GroupAdvantages(NamedTuple):
    advantages: Tensor
    baseline: Tensor
    std: Tensor


def grpo_advantages(rewards: Tensor, group_ids: Tensor, settings: AdvantageSettings) -> GroupAdvantages:
    """One advantage per sample, relative to the samples with the same group id. A lone sample is its own mean."""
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


def gdpo_advantages(components: Mapping[str, Tensor], group_ids: Tensor, settings: AdvantageSettings) -> Tensor:
    """Each named reward is normalised by itself, so that one with a large scale does not drown the others."""
    parts = [
        settings.weights.get(name, 1.0) * grpo_advantages(rewards, group_ids, settings).advantages
        for name, rewards in sorted(components.items())
    ]
    total = torch.stack(parts).sum(0)
    return whiten(total, torch.ones_like(total), correction=1)


def _group_members(group_ids: Tensor) -> tuple[Tensor, Tensor]:
    """For each sample, the indices of its group padded to the largest group, and which of them are real."""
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
