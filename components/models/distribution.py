"""The distribution over next tokens. Sampler and trainer both get it from here, so that they agree."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.models.division import Ranks, joined, largest, summed
from pawl.components.records import Sampling

NUCLEUS_GUESS = 512
_INFINITY_BITS = 0x7F800000


def finish_logits(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    """What some families do after their last linear layer."""
    logits = raw.float() if scale == 1 else raw.float() * scale
    return torch.tanh(logits / cap) * cap if cap else logits


def tempered(logits: Tensor, sampling: Sampling) -> Tensor:
    return logits if sampling.temperature in (0, 1) else logits / sampling.temperature


def log_distribution(logits: Tensor, sampling: Sampling, ranks: Ranks = None) -> Tensor:
    """Logprobs [rows, vocab] after temperature, top-k and top-p. A removed token has minus infinity.

    With `ranks`, each has some of the vocabulary and keeps to it. They exchange a few numbers for each row.
    """
    logits = tempered(logits, sampling)
    if sampling.top_k is not None:
        logits = logits.masked_fill(logits < _highest(logits.detach(), sampling.top_k, ranks)[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        logits = logits.masked_fill(logits < _nucleus_floor(logits.detach(), sampling.top_p, ranks), -torch.inf)
    return logits.log_softmax(-1) if ranks is None else logits - _normaliser(logits, ranks)


def logprobs_at(logits: Tensor, rows: Tensor, tokens: Tensor) -> Tensor:
    """`logits.log_softmax(-1)[rows, tokens]`, whose backward pass makes no further tensor of the logits' size."""
    return _LogprobsAt.apply(logits, rows, rows * logits.shape[-1] + tokens)


class _LogprobsAt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, rows: Tensor, cells: Tensor) -> Tensor:
        logprobs = logits.log_softmax(-1)
        ctx.save_for_backward(logprobs, rows, cells)
        return logprobs.flatten().index_select(0, cells)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (logprobs, rows, cells) = gradients, ctx.saved_tensors
        by_row = gradient.new_zeros(len(logprobs)).index_add_(0, rows, gradient)
        of_logits = logprobs.exp_().mul_(-by_row[:, None])  # In place, so autograd refuses a second backward pass.
        return of_logits.flatten().index_add_(0, cells, gradient).view_as(logprobs), None, None


def _normaliser(logits: Tensor, ranks: Ranks) -> Tensor:
    peak = largest(logits.detach().amax(-1, keepdim=True), ranks)
    return peak + summed((logits - peak).exp().sum(-1, keepdim=True), ranks, used_alike=False).log()


def _highest(logits: Tensor, count: int, ranks: Ranks) -> Tensor:
    """Each row's highest logits in falling order. Beyond the vocabulary they are absent or minus infinity."""
    best = logits.topk(min(count, logits.shape[-1])).values
    if ranks is None:
        return best
    return joined(pad(best, (0, count - best.shape[-1]), value=-torch.inf).T, ranks).T.topk(count).values


def _nucleus_floor(logits: Tensor, top_p: float, ranks: Ranks) -> Tensor:
    """The lowest logit that top-p keeps in each row. Equal logits are kept or removed together."""
    normaliser = _normaliser(logits, ranks)

    def search(rows: Tensor | slice, count: int) -> tuple[Tensor, Tensor]:
        best = _highest(logits[rows], count, ranks)
        short_of_mass = ((best - normaliser[rows]).double().exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
        return best.gather(-1, short_of_mass.clamp(max=best.shape[-1] - 1)), short_of_mass[:, 0] == count

    # The nucleus is nearly always small, so only the rows where it is not pay for more.
    floor, wide = search(slice(None), NUCLEUS_GUESS)
    if wide.any() and ranks is None:
        floor[wide] = search(wide, logits.shape[-1])[0]
    elif wide.any():
        floor[wide] = _bisect_floor(logits[wide], normaliser[wide], top_p, ranks)
    return floor


def _bisect_floor(logits: Tensor, normaliser: Tensor, top_p: float, ranks: Ranks) -> Tensor:
    """Exact, and with no sort across ranks: it decides the bits of a float32, whose magnitudes order as integers."""

    def as_float(order: Tensor) -> Tensor:
        return order.abs().int().view(torch.float32) * order.sign()

    probabilities = (logits - normaliser).double().exp()
    floor = torch.full_like(normaliser, -_INFINITY_BITS, dtype=torch.int64)
    for bit in reversed(range(32)):
        trial = (floor + (1 << bit)).clamp(max=_INFINITY_BITS)
        mass = summed((probabilities * (logits >= as_float(trial))).sum(-1, keepdim=True), ranks)
        floor = torch.where(mass >= top_p, trial, floor)
    return as_float(floor)


def draw(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """A token and its logprob for each row. Each row has its own number in [0, 1), so batching changes nothing."""
    logprobs = log_distribution(logits, sampling)
    if sampling.temperature == 0:
        tokens = logprobs.argmax(-1, keepdim=True)
    else:
        cumulative = logprobs.exp().cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)  # Reached only by NaN logits, which the logprob then shows.
    return tokens[:, 0], logprobs.gather(-1, tokens)[:, 0]
