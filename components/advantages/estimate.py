"""Turning a step's graded samples into advantages: shape the rewards, estimate, whiten, then clip."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from pawl.components.advantages.groups import gdpo_advantages, grpo_advantages, whiten
from pawl.components.advantages.tokens import gae, opd_advantages
from pawl.components.config.algorithms import AdvantageSettings, GaeSettings, KlSettings, ShapingSettings
from pawl.components.errors import PawlError
from pawl.components.losses.base import LossBatch
from pawl.components.losses.custom import call_custom
from pawl.components.losses.kl import kl_estimate
from pawl.components.records import (
    ADVANTAGES,
    MASKED_BY_ENVIRONMENT,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    RETURNS,
    SAMPLER_LOGPROBS,
    TEACHER_CHUNKS,
    TURN_PENALTIES,
    UNFILTERED_OLD_LOGPROBS,
    VALUES,
    Annotation,
    Grade,
    Sample,
)


@dataclass(frozen=True)
class Estimate:
    notes: dict[str, Annotation]  # By sample id.
    metrics: dict[str, float]


@dataclass(frozen=True)
class Estimator:
    """A function from a step's samples to their advantages: by GAE with `GaeSettings`, and otherwise by group."""

    advantage: AdvantageSettings | GaeSettings
    shaping: ShapingSettings = field(default_factory=ShapingSettings)
    kl_coef: float = 0.0
    kl: KlSettings = field(default_factory=KlSettings)
    max_new_tokens: int = 1
    reward_coef: float = 1.0  # The weight of the group advantage. At 0 the rewards are not read.
    adds_teacher_gap: bool = False  # Whether to add the teacher's logprob minus the student's.
    per_sample: Callable[[LossBatch], Tensor] | None = None  # Gives each sample's advantage, replacing GRPO's rule.

    def __call__(self, samples: Sequence[Sample], device: torch.device) -> Estimate:
        names = [ADVANTAGES, RETURNS] if isinstance(self.advantage, GaeSettings) else [ADVANTAGES]
        notes = {sample.id: Annotation(dict.fromkeys(names, sample.spread(0)), weight=0.0) for sample in samples}
        shaping, excludes = self.shaping, self.shaping.truncated == "exclude"
        counted = [
            sample for sample in samples if sample.weight and not (excludes and sample.finish_reason == "length")
        ]
        metrics: dict[str, float] = {}
        if counted:
            batch = LossBatch.of(_with_lone_failures_floored(counted), device)
            truncated = torch.tensor([sample.finish_reason == "length" for sample in counted], device=device)
            rewards = shape_rewards(batch.rewards, batch.lengths, truncated, shaping, self.max_new_tokens)
            weights = batch.weights * ~truncated if shaping.truncated == "mask" else batch.weights
            if any(flags := [sample.grade.value(MASKED_BY_ENVIRONMENT) == 1 for sample in counted]):
                weights = weights * ~torch.tensor(flags, device=device)
            if shaping.max_prob_error:
                errors = prob_errors(batch)
                weights = weights * (errors <= shaping.max_prob_error)
                metrics["max_seq_mult_prob_error"] = errors.max().item()
            if shaping != ShapingSettings():
                metrics["shaped_reward"] = rewards.mean().item()
            batch = replace(batch, rewards=rewards, weights=weights)

            penalties = torch.zeros_like(batch.sample_index, dtype=torch.float64)
            if self.kl_coef and self.kl.applied_to != "loss":
                divergence = kl_estimate(_unfiltered_old(batch), batch.columns[REFERENCE_LOGPROBS], self.kl)
                penalties, metrics["kl_penalty"] = self.kl_coef * divergence, divergence.mean().item()
            whole = self._columns(batch, penalties, [sample.grade for sample in counted])
            columns = [column.cpu().split(batch.lengths.tolist()) for column in whole]
            for sample, weight, *parts in zip(counted, weights.tolist(), *columns, strict=True):
                spread = {name: sample.spread(part.numpy()) for name, part in zip(names, parts, strict=True)}
                if TURN_PENALTIES in sample.columns:
                    spread[ADVANTAGES] = _penalised(
                        spread[ADVANTAGES], sample.columns[TURN_PENALTIES], self.advantage.clip
                    )
                notes[sample.id] = Annotation(spread, weight=weight)
        metrics["masked_samples"] = sum(bool(sample.weight and not notes[sample.id].weight) for sample in samples)
        return Estimate(notes, metrics)

    def _columns(self, batch: LossBatch, penalties: Tensor, grades: Sequence[Grade]) -> list[Tensor]:
        """Return each token's advantage and, with GAE, the critic's target. `penalties` are the KL's, per token."""
        settings, in_reward, returns = self.advantage, penalties * (self.kl.applied_to == "reward"), None
        if isinstance(settings, GaeSettings):
            advantages, returns = gae(batch, batch.columns[VALUES], -in_reward, settings)
        elif self.reward_coef:
            rewarded = replace(batch, rewards=batch.rewards - batch.sample_sum(in_reward))
            advantages = self.reward_coef * self._by_group(rewarded, settings, grades)
        else:
            advantages = torch.zeros_like(penalties)
        advantages, has_signal = advantages - (penalties - in_reward), torch.ones_like(penalties)
        if self.adds_teacher_gap:
            advantages = advantages + opd_advantages(batch, _unfiltered_old(batch))
            if not self.reward_coef:  # Otherwise whitening would favour the tokens that the teacher cannot score.
                has_signal = (batch.columns[TEACHER_CHUNKS] >= 0).double()
        if settings.whiten:  # As in NeMo RL, only GAE uses the sample variance.
            weights = batch.weights[batch.sample_index] * has_signal
            advantages = whiten(advantages, weights, 0 if returns is None else 1) * has_signal
        if settings.clip:
            advantages = advantages.clamp(*settings.clip)
        return [advantages] if returns is None else [advantages, returns]

    def _by_group(self, batch: LossBatch, settings: AdvantageSettings, grades: Sequence[Grade]) -> Tensor:
        if settings.function:
            sizes = {"sample": len(batch.rewards), "token": len(batch.sample_index)}
            advantages = call_custom("algorithm.advantage.function", settings.function, sizes, batch).double()
            return advantages if len(advantages) == sizes["token"] else advantages[batch.sample_index]
        if self.per_sample:
            return self.per_sample(batch)[batch.sample_index]
        if not settings.per_component:
            return grpo_advantages(batch.rewards, batch.group_ids, settings).advantages[batch.sample_index]
        return _by_component(batch, settings, grades)[batch.sample_index]


def _by_component(batch: LossBatch, settings: AdvantageSettings, grades: Sequence[Grade]) -> Tensor:
    """Return each sample's GDPO advantage. The rewards of a list have weights, and any may be absent from a step."""
    components, weights = batch.components, None
    if listed := {name for grade in grades for name in grade.weights}:
        components = dict.fromkeys(listed, torch.zeros_like(batch.rewards)) | dict(components)
        weights = {
            name: batch.rewards.new_tensor([x.weights.get(name, 0.0) if x.weights else 1.0 for x in grades])
            for name in components
        }
    else:
        returned = f"The reward returned {', '.join(components) or 'one number'}."
        if len(components) < 2:
            raise PawlError(f"algorithm.advantage.per_component needs a dict of at least two named rewards. {returned}")
        if unknown := settings.weights.keys() - components.keys():
            raise PawlError(f"algorithm.advantage.weights names {min(unknown)}. {returned}")
    return gdpo_advantages(components, batch.group_ids, settings, weights)


def _with_lone_failures_floored(samples: Sequence[Sample]) -> list[Sample]:
    """Give the step's lowest reward to failed samples in groups with no grade, as 0 may beat every real reward."""
    graded = [sample for sample in samples if sample.grade.is_graded]
    groups, lowest = {sample.group_id for sample in graded}, min([0.0, *(sample.grade.reward for sample in graded)])
    return [
        replace(x, grade=replace(x.grade, reward=lowest)) if x.grade.floored and x.group_id not in groups else x
        for x in samples
    ]


def _penalised(advantages: np.ndarray, penalties: np.ndarray, clip: tuple[float, float] | None) -> np.ndarray:
    """Replace the advantages of faulty turns. As in NeMo RL, a penalty is clipped but not whitened."""
    return np.where(penalties != 0, penalties.clip(*clip) if clip else penalties, advantages)


def _unfiltered_old(batch: LossBatch) -> Tensor:
    return batch.columns[UNFILTERED_OLD_LOGPROBS if UNFILTERED_OLD_LOGPROBS in batch.columns else OLD_LOGPROBS]


def shape_rewards(
    rewards: Tensor, lengths: Tensor, truncated: Tensor, settings: ShapingSettings, max_new_tokens: int
) -> Tensor:
    """Rescale the rewards, then apply the penalties for cut-off and for over-long samples."""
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
    """Return, for each sample, the mean factor by which sampler and trainer disagree on a token's probability."""
    gaps = (batch.columns[SAMPLER_LOGPROBS] - batch.columns[OLD_LOGPROBS]).abs()
    weights = batch.weights[batch.sample_index] * gaps.isfinite()  # Skips tokens that top-k or top-p removed.
    return batch.sample_mean((weights * gaps.nan_to_num(posinf=0)).exp(), weights)  # Weighted as in NeMo RL.
