"""The distribution over next tokens. Sampler and trainer both get it from here, so that they agree."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.kernels.parallel_groups import Ranks, joined, largest, summed
from pawl.components.records import Sampling

NUCLEUS_GUESS = 512
_DRAW_BLOCK = 128
_INFINITY_BITS = 0x7F800000


def finish_logits(raw: Tensor, scale: float, cap: float | None) -> Tensor:
    """Apply the scale and the soft cap that some model families have after their last linear layer."""
    logits = raw.float() if scale == 1 else raw.float() * scale
    return torch.tanh(logits / cap) * cap if cap else logits


def log_distribution(logits: Tensor, sampling: Sampling, ranks: Ranks = None) -> Tensor:
    """Return logprobs [rows, vocab] after temperature, top-k and top-p. A removed token has minus infinity.

    With `ranks`, the vocabulary is sharded and stays so: the ranks exchange only a few numbers for each row.
    """
    logits = _filtered(logits, sampling, ranks)
    return logits.log_softmax(-1) if ranks is None else logits - _normaliser(logits, ranks)


def _filtered(logits: Tensor, sampling: Sampling, ranks: Ranks = None, may_read: bool = True) -> Tensor:
    """Apply temperature, top-k and top-p. Without `may_read`, avoid host reads by searching the widest nucleus."""
    if sampling.banned_ids:
        logits = logits.clone()
        for token_id in sampling.banned_ids:  # A list as the index would be copied from the host, which no graph holds.
            logits[..., token_id] = -torch.inf
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    if sampling.top_k is not None:
        logits = logits.masked_fill(logits < _highest(logits.detach(), sampling.top_k, ranks)[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        widest = None if may_read else sampling.top_k or logits.shape[-1]
        floor = _nucleus_floor(logits.detach(), sampling.top_p, ranks, widest)
        logits = logits.masked_fill(logits < floor, -torch.inf)
    return logits


def _normaliser(logits: Tensor, ranks: Ranks) -> Tensor:
    peak = largest(logits.detach().amax(-1, keepdim=True), ranks)
    return peak + summed((logits - peak).exp().sum(-1, keepdim=True), ranks, used_alike=False).log()


def _highest(logits: Tensor, count: int, ranks: Ranks) -> Tensor:
    """Return each row's `count` highest logits, descending. Any beyond the vocabulary are absent or minus infinity."""
    best = logits.topk(min(count, logits.shape[-1])).values
    if ranks is None:
        return best
    return joined(pad(best, (0, count - best.shape[-1]), value=-torch.inf).T, ranks).T.topk(count).values


def _nucleus_floor(logits: Tensor, top_p: float, ranks: Ranks, widest: int | None) -> Tensor:
    """Return the lowest logit that top-p keeps in each row. Equal logits are kept or removed together."""
    normaliser = _normaliser(logits, ranks)

    def search(rows: Tensor | slice, count: int) -> tuple[Tensor, Tensor]:
        best = _highest(logits[rows], count, ranks)
        short_of_mass = ((best - normaliser[rows]).double().exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
        return best.gather(-1, short_of_mass.clamp(max=best.shape[-1] - 1)), short_of_mass[:, 0] == count

    if widest is not None:
        return search(slice(None), widest)[0]
    # The nucleus is nearly always small, so only the rows where it is not pay for more.
    floor, wide = search(slice(None), NUCLEUS_GUESS)
    if wide.any() and ranks is None:
        floor[wide] = search(wide, logits.shape[-1])[0]
    elif wide.any():
        floor[wide] = _bisect_floor(logits[wide], normaliser[wide], top_p, ranks)
    return floor


def _bisect_floor(logits: Tensor, normaliser: Tensor, top_p: float, ranks: Ranks) -> Tensor:
    """Find the floor exactly, with no sort across ranks, by bisecting a float32's bits, which order as integers do."""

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
    """Return a token and its logprob for each row, from the row's number in [0, 1), so batching changes nothing.

    It inverts the cumulative distribution, first over blocks of the vocabulary and then within one block.
    """
    logits, vocab = _filtered(logits, sampling, may_read=logits.is_cpu), logits.shape[-1]
    probabilities = logits.softmax(-1)
    if sampling.temperature == 0:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        padded = pad(probabilities, (0, spare)) if (spare := -vocab % _DRAW_BLOCK) else probabilities
        blocks = padded.unflatten(1, (-1, _DRAW_BLOCK))
        block, rest = _invert(blocks.sum(-1), uniforms[:, None])
        within, _ = _invert(blocks.gather(1, block[..., None].expand(-1, 1, _DRAW_BLOCK))[:, 0], rest)
        tokens = (block * _DRAW_BLOCK + within).clamp(max=vocab - 1)
    return tokens[:, 0], probabilities.gather(-1, tokens)[:, 0].log()


def _invert(masses: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return the entry in which each row's number falls, and the offset within that entry as a number in [0, 1)."""
    ends = masses.cumsum(-1, dtype=torch.float64)
    target = uniforms * ends[:, -1:]
    # Only NaN logits reach the limit, and the logprob then shows them.
    entry = torch.searchsorted(ends, target, right=True).clamp(max=masses.shape[-1] - 1)
    return entry, (1 - (ends.gather(-1, entry) - target) / masses.gather(-1, entry)).clamp(0, 1 - 2**-53)
