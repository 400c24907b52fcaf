"""Per-token estimates of the divergence between two policies."""

import torch
from torch import Tensor

from pawl.components.config.algorithms import KlSettings


def raw_estimate(difference: Tensor, estimator: str) -> Tensor:
    """Estimate KL(a, b) from `difference = log b - log a` at a token drawn from a."""
    if estimator == "k1":
        return -difference
    if estimator == "k2":
        return difference.square() / 2
    return torch.expm1(difference) - difference


def kl_estimate(logprobs: Tensor, reference: Tensor, settings: KlSettings, weight: Tensor | None = None) -> Tensor:
    """Return the clamped estimate. A `weight` that depends on `logprobs` adds a score-function gradient."""
    keep_gradient = settings.clamped_gradient == "keep"
    difference = reference - logprobs
    bounded = _clamp(difference, settings.input_clamp, keep_gradient)
    estimate = raw_estimate(bounded, settings.estimator)
    if weight is not None:
        estimate = estimate * (weight if keep_gradient else torch.where(bounded == difference, weight, weight.detach()))
    return _clamp(estimate, settings.output_clamp, keep_gradient)


def _clamp(values: Tensor, bound: float | None, keep_gradient: bool) -> Tensor:
    if bound is None:
        return values
    clamped = values.clamp(-bound, bound)
    return clamped.detach() + (values - values.detach()) if keep_gradient else clamped
