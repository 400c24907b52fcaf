"""A step's graded samples to their columns of advantages: shape, estimate, whiten, clip."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from pawl.components.advantages.gae import gae
from pawl.components.advantages.groups import gdpo_advantages, grpo_advantages
from pawl.components.advantages.shaping import prob_errors, shape_rewards
from pawl.components.advantages.teacher import opd_advantages
from pawl.components.advantages.whitening import whiten
from pawl.components.errors import PawlError
from pawl.components.losses.base import LossBatch
from pawl.components.losses.kl import kl_estimate
from pawl.components.own_maths import call_own
from pawl.components.recipe.algorithms import (
    AdvantageSettings,
    CriticFreeSettings,
    OpdSettings,
    PpoSettings,
    ShapingSettings,
    TaughtOnPolicySettings,
)
from pawl.components.records import (
    ADVANTAGES,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    RETURNS,
    TEACHER_CHUNKS,
    UNFILTERED_OLD_LOGPROBS,
    VALUES,
    Annotation,
    Sample,
)


@dataclass(frozen=True)
class Estimate:
    notes: dict[str, Annotation]  # By sample id.
    figures: dict[str, float]


def estimate(
    settings: CriticFreeSettings | PpoSettings, max_new_tokens: int, samples: Sequence[Sample], device: torch.device
) -> Estimate:
    shaping, names = settings.shaping, [ADVANTAGES, *[RETURNS] * isinstance(settings, PpoSettings)]
    notes = {sample.id: Annotation(dict.fromkeys(names, sample.spread(0)), weight=0.0) for sample in samples}
    counted = [s for s in samples if s.weight and not (shaping.truncated == "exclude" and s.finish_reason == "length")]
    figures: dict[str, float] = {}
    if counted:
        batch = LossBatch.of(counted, device)
        truncated = torch.tensor([sample.finish_reason == "length" for sample in counted], device=device)
        rewards = shape_rewards(batch.rewards, batch.lengths, truncated, shaping, max_new_tokens)
        weights = batch.weights * ~truncated if shaping.truncated == "mask" else batch.weights
        if shaping.max_prob_error:
            errors = prob_errors(batch)
            weights = weights * (errors <= shaping.max_prob_error)
            figures["max_seq_mult_prob_error"] = errors.max().item()
        if shaping != ShapingSettings():
            figures["shaped_reward"] = rewards.mean().item()
        batch = replace(batch, rewards=rewards, weights=weights)

        penalties = torch.zeros_like(batch.sample_index, dtype=torch.float64)
        if settings.kl_coef and settings.kl.applied_to != "loss":
            divergence = kl_estimate(_unfiltered_old(batch), batch.columns[REFERENCE_LOGPROBS], settings.kl)
            penalties, figures["kl_penalty"] = settings.kl_coef * divergence, divergence.mean().item()
        columns = {name: x.cpu().split(batch.lengths.tolist()) for name, x in _columns(batch, penalties, settings)}
        for index, (sample, weight) in enumerate(zip(counted, weights.tolist(), strict=True)):
            notes[sample.id] = Annotation(
                {n: sample.spread(x[index].numpy()) for n, x in columns.items()}, None, weight
            )
    figures["masked_samples"] = sum(bool(sample.weight and not notes[sample.id].weight) for sample in samples)
    return Estimate(notes, figures)


def _columns(
    batch: LossBatch, penalties: Tensor, settings: CriticFreeSettings | PpoSettings
) -> list[tuple[str, Tensor]]:
    in_reward, others = penalties * (settings.kl.applied_to == "reward"), []
    if isinstance(settings, PpoSettings):
        advantages, returns = gae(batch, batch.columns[VALUES], -in_reward, settings.advantage)
        others.append((RETURNS, returns))
    elif settings.learns_from_rewards:
        rewarded = replace(batch, rewards=batch.rewards - batch.sample_sum(in_reward))
        coef = settings.reward_coef if isinstance(settings, TaughtOnPolicySettings) else 1.0
        advantages = coef * _without_critic(rewarded, settings.advantage)
    else:
        advantages = torch.zeros_like(penalties)
    advantages, has_signal = advantages - (penalties - in_reward), torch.ones_like(penalties)
    if isinstance(settings, OpdSettings):
        advantages = advantages + opd_advantages(batch, _unfiltered_old(batch))
        if not settings.learns_from_rewards:  # Or whitening would favour the tokens that the teacher cannot score.
            has_signal = (batch.columns[TEACHER_CHUNKS] >= 0).double()
    if settings.advantage.whiten:  # Each with the variance that NeMo RL uses for it.
        weights = batch.weights[batch.sample_index] * has_signal
        advantages = whiten(advantages, weights, int(isinstance(settings, PpoSettings))) * has_signal
    if settings.advantage.clip:
        advantages = advantages.clamp(*settings.advantage.clip)
    return [(ADVANTAGES, advantages), *others]


def _unfiltered_old(batch: LossBatch) -> Tensor:
    return batch.columns[UNFILTERED_OLD_LOGPROBS if UNFILTERED_OLD_LOGPROBS in batch.columns else OLD_LOGPROBS]


def _without_critic(batch: LossBatch, settings: AdvantageSettings) -> Tensor:
    if settings.function:
        sizes = {"sample": len(batch.rewards), "token": len(batch.sample_index)}
        advantages = call_own("algorithm.advantage.function", settings.function, sizes, batch).double()
        return advantages if len(advantages) == sizes["token"] else advantages[batch.sample_index]
    if not settings.per_component:
        return grpo_advantages(batch.rewards, batch.group_ids, settings).advantages[batch.sample_index]
    returned = f"The reward returned {', '.join(batch.components) or 'one number'}."
    if len(batch.components) < 2:
        raise PawlError(f"algorithm.advantage.per_component needs a dict of at least two named rewards. {returned}")
    if unknown := settings.weights.keys() - batch.components.keys():
        raise PawlError(f"algorithm.advantage.weights names {min(unknown)}. {returned}")
    return gdpo_advantages(batch.components, batch.group_ids, settings)[batch.sample_index]
