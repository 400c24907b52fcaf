"""The clipped policy-gradient loss, with its KL penalty and its diagnostics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from pawl.components.config.algorithms import KlSettings, LossSettings
from pawl.components.losses.base import LossBatch, LossOutput, Mean, ModelOutput, Totals
from pawl.components.losses.custom import call_custom
from pawl.components.losses.kl import kl_estimate, raw_estimate
from pawl.components.records import ADVANTAGES, OLD_LOGPROBS, REFERENCE_LOGPROBS, SAMPLER_LOGPROBS, Sample


@dataclass(frozen=True)
class ClippedLoss:
    """The policy-gradient loss of GRPO, PPO and their variants.

    With `is_on_policy`, or with no `old_logprobs` column, the old policy is the current one and the ratio is exactly 1.
    The column would not give 1: its pass is packed differently, and in bfloat16 GSPO would clip on the rounding.
    """

    settings: LossSettings
    kl_coef: float
    kl: KlSettings
    max_new_tokens: int = 1
    is_on_policy: bool = False
    needs_whole_groups = False

    @property
    def outputs(self) -> frozenset[ModelOutput]:
        extra: dict[ModelOutput, float] = {"unfiltered_logprobs": self.kl_coef, "entropy": self.settings.entropy_coef}
        return frozenset(["logprobs", *(name for name, coefficient in extra.items() if coefficient)])

    def counts(self, sample: Sample) -> Totals:
        tokens = sample.weight * sample.num_trained
        return {"tokens": tokens, "samples": sample.weight, "positive_tokens": tokens * (sample.grade.reward > 0)}

    def contributes(self, sample: Sample) -> bool:
        imitated = self.settings.positive_nll_coef and sample.grade.reward > 0
        regularised = self.kl_coef or self.settings.entropy_coef or self.settings.function
        has_advantage = sample.columns[ADVANTAGES][sample.loss_mask].any()
        return bool(sample.weight and sample.num_trained and (has_advantage or regularised or imitated))

    def __call__(self, outputs: Mapping[ModelOutput, Tensor], batch: LossBatch, totals: Totals) -> LossOutput:
        settings, index = self.settings, batch.sample_index
        logprobs = outputs["logprobs"].double()
        old = logprobs.detach() if self.is_on_policy else batch.columns.get(OLD_LOGPROBS, logprobs.detach())
        # Top-k or top-p in the trainer may remove a sampled token. That token is not `live`, and has no gradient.
        live = ~(logprobs.isneginf() | old.isneginf())
        logprobs, old, sampled = (torch.where(live, x, 0.0) for x in (logprobs, old, batch.columns[SAMPLER_LOGPROBS]))
        token_weights = batch.weights[index]
        everywhere = torch.ones_like(live)

        def token_mean(values: Tensor, mask: Tensor = live) -> Mean:
            return Mean((values * mask * token_weights).sum(), (mask * token_weights).sum())

        def average(values: Tensor) -> Mean:
            if settings.average == "token":
                return batch.token_mean(values)
            if settings.average == "fixed":
                return Mean(batch.token_mean(values).total, batch.weights.sum() * self.max_new_tokens)
            return Mean((batch.sample_mean(values, everywhere) * batch.weights).sum(), batch.weights.sum())

        samples = totals["samples"]
        divisors = {"token": totals["tokens"], "sequence": samples, "fixed": samples * self.max_new_tokens}
        divisor = divisors[settings.average] or 1.0
        surrogate, ratio, clamped = _surrogate(logprobs, old, live, batch, settings)
        if settings.function:
            sizes = {"token": len(index)}
            surrogate = call_custom("algorithm.loss.function", settings.function, sizes, logprobs, old, batch)
        correction, outside = _sampler_weights(old - sampled, live, batch, settings)
        if settings.correction.type != "none":
            surrogate = surrogate * correction
        loss = average(surrogate * live).total / divisor

        diagnostics = _mismatch(old, sampled, token_weights, self.kl.estimator) | {
            "probs_ratio": ratio,
            "probs_ratio_clamped": clamped,
            "clipped_share": ratio != clamped,
            "sampling_importance_ratio": correction,
            "approx_entropy": -(logprobs - sampled).exp() * logprobs,
        }
        means = {name: token_mean(values.detach()) for name, values in diagnostics.items()}
        means["filtered_share"] = token_mean(~live, everywhere)
        if settings.correction.type == "seq-mask-tis":
            dropped = batch.sample_sum(outside.double()) > 0
            means["is_oob_ratio"] = Mean((dropped * batch.weights).sum(), batch.weights.sum())
        elif settings.correction.high is not None:
            means["is_oob_ratio"] = token_mean(outside)

        if self.kl.applied_to == "loss":  # Otherwise the advantage stage reports it.
            means["kl_penalty"] = average(torch.zeros_like(logprobs))
        if self.kl_coef:
            # The reference is a whole distribution, so the policy is compared with it before top-k and top-p.
            unfiltered = outputs["unfiltered_logprobs"].double()
            drift = logprobs - sampled if self.kl.sampler_weighted else unfiltered - unfiltered.detach()
            estimate = kl_estimate(unfiltered, batch.columns[REFERENCE_LOGPROBS], self.kl, drift.exp())
            means["kl_penalty"] = average(estimate)
            loss = loss + self.kl_coef * means["kl_penalty"].total / divisor
        if settings.entropy_coef:
            loss = loss - settings.entropy_coef * average(outputs["entropy"].double()).total / divisor
        if settings.positive_nll_coef:
            means["positive_nll_loss"] = token_mean(-logprobs, batch.rewards[index] > 0)
            nll = means["positive_nll_loss"].total / (totals["positive_tokens"] or 1.0)
            loss = loss + settings.positive_nll_coef * nll

        if not len(index):
            return LossOutput(loss, means)
        counted, ratio = live & (token_weights > 0), ratio.detach()
        least, most = ratio.where(counted, torch.inf).min(), ratio.where(counted, -torch.inf).max()
        return LossOutput(loss, means, {"probs_ratio_min": least}, {"probs_ratio_max": most})


def _surrogate(
    logprobs: Tensor, old: Tensor, live: Tensor, batch: LossBatch, settings: LossSettings
) -> tuple[Tensor, Tensor, Tensor]:
    """Return, per token, the objective to minimise, the ratio, and the ratio after clipping."""
    advantages = batch.columns[ADVANTAGES]
    if settings.objective == "reinforce":
        return -advantages * logprobs, logprobs, logprobs
    log_ratio = logprobs - old
    if settings.ratio == "sequence":
        log_ratio = batch.sample_mean(log_ratio, live).index_select(0, batch.sample_index)
    ratio = log_ratio.exp()
    clamped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high)
    if settings.objective == "cispo":
        return -advantages * clamped.detach() * logprobs, ratio, clamped
    # `where` and not `maximum`, which would halve the gradient of a ratio that lies exactly on a bound.
    surrogate = -advantages * torch.where(advantages * clamped < advantages * ratio, clamped, ratio)
    if settings.dual_clip:
        surrogate = torch.where(advantages < 0, torch.minimum(surrogate, -advantages * settings.dual_clip), surrogate)
    return surrogate, ratio, clamped


def _mismatch(old: Tensor, sampled: Tensor, weights: Tensor, estimator: str) -> dict[str, Tensor]:
    """Return per-token metrics of how far the sampler's logprobs are from the trainer's for the same weights."""
    midpoint = torch.logaddexp(old, sampled) - math.log(2)
    return {
        "token_mult_prob_error": (weights * (sampled - old).abs()).exp(),  # NeMo RL also weights the exponent.
        "gen_kl_error": raw_estimate(old - sampled, estimator),
        "policy_kl_error": raw_estimate(sampled - old, estimator),
        "js_divergence_error": (raw_estimate(old - midpoint, "k3") + raw_estimate(sampled - midpoint, "k3")) / 2,
    }


def _sampler_weights(gap: Tensor, live: Tensor, batch: LossBatch, settings: LossSettings) -> tuple[Tensor, Tensor]:
    """Return each token's importance weight and whether it was out of bounds. `gap` is log trainer - log sampler."""
    correction = settings.correction
    sample_gap = batch.sample_mean(gap, live)[batch.sample_index]
    if settings.ratio == "sequence":
        product = correction.sequence_weight == "product"
        gap = (batch.sample_sum(gap * live) * batch.weights)[batch.sample_index] if product else sample_gap
    weights = gap.exp().nan_to_num(nan=0.0, posinf=0.0)
    low, high = correction.low or 0.0, correction.high or torch.inf
    judged = sample_gap.exp() if correction.type == "seq-mask-tis" else weights
    outside = (judged < low) | (judged > high)
    return (weights.clamp(low, high) if correction.type == "tis" else weights * ~outside), outside
