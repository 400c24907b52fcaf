"""The fused head's work on whole rows of logits, as one Triton kernel for forward and one for backward."""

# Triton would read Python annotations of a kernel's arguments as Triton types.
# mypy: disable-error-code=no-untyped-def

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from pawl.components.kernels.fused_head import LogitRule

BLOCK, WARPS = 8192, 16


class TritonRows:
    def statistics(self, raw: Tensor, rule: LogitRule, with_entropy: bool) -> Tensor:
        statistics = raw.new_zeros(3, len(raw), dtype=torch.float32)
        if len(raw):
            row_statistics[(len(raw),)](raw, statistics, len(raw), **_settings(raw, rule, with_entropy))
        return statistics

    def write_gradient(self, raw: Tensor, rule: LogitRule, statistics: Tensor, weights: Tensor, entropy: bool) -> None:
        if len(raw):
            row_gradient[(len(raw),)](raw, statistics, weights, len(raw), **_settings(raw, rule, entropy))


def _settings(raw: Tensor, rule: LogitRule, with_entropy: bool) -> dict[str, Any]:
    numbers = {"scale": float(rule.scale), "cap": float(rule.cap or 1), "temperature": float(rule.temperature)}
    switches = {"HAS_CAP": bool(rule.cap), "WITH_ENTROPY": with_entropy}
    return numbers | switches | {"VOCAB": raw.shape[1], "BLOCK": BLOCK, "num_warps": WARPS}


@triton.jit
def _logits_and_slope(raw, scale, cap, temperature, HAS_CAP: tl.constexpr):
    logits = raw.to(tl.float32) * scale
    slope = scale / temperature
    if HAS_CAP:
        tanh = 2 * tl.sigmoid(2 * logits / cap) - 1
        logits = tanh * cap
        slope = slope * (1 - tanh * tanh)
    return logits / temperature, slope


@triton.jit(do_not_specialize=["rows"])
def row_statistics(
    raw,
    statistics,
    rows,
    scale,
    cap,
    temperature,
    HAS_CAP: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    # Over the logits so far: the highest, the sum of exp(logit - peak), and that of exp(logit - peak) * (logit - peak).
    peak = tl.full((), -1e30, tl.float32)
    total = tl.zeros((), tl.float32)
    moment = tl.zeros((), tl.float32)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = tl.load(raw + row * VOCAB + tokens, mask=tokens < VOCAB, other=0.0)
        logits, _ = _logits_and_slope(values, scale, cap, temperature, HAS_CAP)
        logits = tl.where(tokens < VOCAB, logits, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(logits, 0))
        decay = tl.exp(peak - new_peak)
        masses = tl.exp(logits - new_peak)
        if WITH_ENTROPY:
            moment = decay * (moment + total * (peak - new_peak))
            moment += tl.sum(masses * tl.where(masses > 0, logits - new_peak, 0.0), 0)
        total = decay * total + tl.sum(masses, 0)
        peak = new_peak
    tl.store(statistics + row, peak)
    tl.store(statistics + rows + row, tl.log(total))
    if WITH_ENTROPY:
        tl.store(statistics + 2 * rows + row, tl.log(total) - moment / total)


@triton.jit(do_not_specialize=["rows"])
def row_gradient(
    raw,
    statistics,
    weights,
    rows,
    scale,
    cap,
    temperature,
    HAS_CAP: tl.constexpr,
    WITH_ENTROPY: tl.constexpr,
    VOCAB: tl.constexpr,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    peak = tl.load(statistics + row)
    log_total = tl.load(statistics + rows + row)
    entropy = tl.load(statistics + 2 * rows + row)
    grad_logprobs = tl.load(weights + row)
    grad_entropy = tl.load(weights + rows + row)
    for start in range(0, VOCAB, BLOCK):
        tokens = start + tl.arange(0, BLOCK)
        values = tl.load(raw + row * VOCAB + tokens, mask=tokens < VOCAB, other=-float("inf"))
        logits, slope = _logits_and_slope(values, scale, cap, temperature, HAS_CAP)
        logprobs = logits - peak - log_total
        probabilities = tl.exp(logprobs)
        gradient = -grad_logprobs * probabilities
        if WITH_ENTROPY:
            gradient -= grad_entropy * probabilities * (tl.where(probabilities > 0, logprobs, 0.0) + entropy)
        tl.store(raw + row * VOCAB + tokens, (gradient * slope).to(raw.dtype.element_ty), mask=tokens < VOCAB)
