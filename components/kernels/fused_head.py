"""Logprobs and entropy from a head's raw logits, with no float32 copy of them.

The forward pass keeps three numbers for each row. The backward pass overwrites the logits with their gradient.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from pawl.components.kernels.distribution import finish_logits

_TILE = {"cpu": 1 << 19, "cuda": 1 << 27}  # Logits that are float32 at one time. On a CPU they stay in its cache.


@dataclass(frozen=True)
class LogitRule:
    """The scale, soft cap and temperature that turn raw logits into those whose softmax is the distribution."""

    scale: float = 1.0
    cap: float | None = None
    temperature: float = 1.0

    def logits(self, raw: Tensor) -> Tensor:
        logits = finish_logits(raw, self.scale, self.cap)
        return logits if self.temperature == 1 else logits / self.temperature

    def slope(self, logits: Tensor) -> Tensor | float:
        """Return the derivative with respect to the raw logit, given the results of `logits`."""
        linear = self.scale / self.temperature
        return linear * (1 - (logits * (self.temperature / self.cap)).square()) if self.cap else linear


class RowKernels(Protocol):
    def statistics(self, raw: Tensor, rule: LogitRule, with_entropy: bool) -> Tensor:
        """Return [3, rows]: the highest logit, the logsumexp of the logits minus that, and the entropy or 0."""

    def write_gradient(self, raw: Tensor, rule: LogitRule, statistics: Tensor, weights: Tensor, entropy: bool) -> None:
        """Overwrite `raw` with the gradient of `weights[0] * -logsumexp + weights[1] * entropy` for each row."""


class PlainRows:
    def statistics(self, raw: Tensor, rule: LogitRule, with_entropy: bool) -> Tensor:
        statistics = raw.new_zeros(3, len(raw), dtype=torch.float32)
        for rows in _tiles(raw):
            logprobs = (logits := rule.logits(raw[rows])).log_softmax(-1)
            statistics[0, rows], statistics[1, rows] = logits.amax(-1), -logprobs.amax(-1)
            if with_entropy:
                statistics[2, rows] = -(logits.softmax(-1) * _finite(logprobs)).sum(-1)
        return statistics

    def write_gradient(self, raw: Tensor, rule: LogitRule, statistics: Tensor, weights: Tensor, entropy: bool) -> None:
        for rows in _tiles(raw):
            logits = rule.logits(raw[rows])
            factor = _factor(logits, statistics[:, rows, None], weights[:, rows, None], entropy) * rule.slope(logits)
            raw[rows] = logits.softmax(-1).mul_(factor)


def logprobs_and_entropy(
    raw: Tensor, rows: Tensor, tokens: Tensor, rule: LogitRule, with_entropy: bool, kernels: RowKernels
) -> tuple[Tensor, Tensor]:
    """Return the logprob of each distinct cell `[rows, tokens]`, and each row's entropy or 0.

    The backward pass overwrites `raw`, so nothing else may need it afterwards.
    """
    return _FusedHead.apply(raw.contiguous(), rows, tokens, rule, with_entropy, kernels)


class _FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, raw: Tensor, rows: Tensor, tokens: Tensor, rule: LogitRule, with_entropy: bool, kernels: RowKernels
    ) -> tuple[Tensor, Tensor]:
        statistics, cells = kernels.statistics(raw, rule, with_entropy), rows * raw.shape[1] + tokens
        logits = rule.logits(raw.view(-1).index_select(0, cells))
        ctx.rule, ctx.with_entropy, ctx.kernels = rule, with_entropy, kernels
        ctx.save_for_backward(raw, statistics, rows, cells, logits)
        return _logprobs(logits, statistics.index_select(1, rows)), statistics[2].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad_logprobs, grad_entropy), (raw, statistics, rows, cells, logits) = gradients, ctx.saved_tensors
        weights = torch.stack([grad_logprobs.new_zeros(len(raw)).index_add_(0, rows, grad_logprobs), grad_entropy])
        ctx.kernels.write_gradient(raw := raw.detach(), ctx.rule, statistics, weights, ctx.with_entropy)
        # A likely token's gradient is the small difference of two terms, so they are added before any rounding.
        statistics, weights = (x.index_select(1, rows) for x in (statistics, weights))
        grad_cells = _logprobs(logits, statistics).exp() * _factor(logits, statistics, weights, ctx.with_entropy)
        raw.view(-1).index_copy_(0, cells, ((grad_cells + grad_logprobs) * ctx.rule.slope(logits)).to(raw.dtype))
        return raw, None, None, None, None, None


def _logprobs(logits: Tensor, statistics: Tensor) -> Tensor:
    return logits - statistics[0] - statistics[1]


def _factor(logits: Tensor, statistics: Tensor, weights: Tensor, with_entropy: bool) -> Tensor:
    """Return the factor by which a token's probability is multiplied in the gradient of its logit."""
    if not with_entropy:
        return -weights[0]
    return -weights[0] - weights[1] * (_finite(_logprobs(logits, statistics)) + statistics[2])


def _finite(logprobs: Tensor) -> Tensor:
    """Replace minus infinity with 0, since a token that cannot be drawn adds nothing to the entropy."""
    return logprobs.nan_to_num(torch.nan, neginf=0.0)


def _tiles(raw: Tensor) -> list[slice]:
    rows = max(1, _TILE[raw.device.type] // raw.shape[1])
    return [slice(start, start + rows) for start in range(0, len(raw), rows)]
