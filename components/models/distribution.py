"""The distribution over next tokens. Sampler and trainer both get it from here, so that they agree."""

import torch
from torch import Tensor

from pawl.components.records import Sampling

_NUCLEUS_GUESS = 512


def tempered(logits: Tensor, sampling: Sampling) -> Tensor:
    return logits if sampling.temperature in (0, 1) else logits / sampling.temperature


def log_distribution(logits: Tensor, sampling: Sampling) -> Tensor:
    """Logprobs [rows, vocab] after temperature, top-k and top-p. A removed token has minus infinity."""
    logits = tempered(logits, sampling)
    if sampling.top_k is not None and sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.detach().topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        logits = logits.masked_fill(logits < _nucleus_floor(logits.detach(), sampling.top_p), -torch.inf)
    return logits.log_softmax(-1)


def _nucleus_floor(logits: Tensor, top_p: float) -> Tensor:
    """The lowest logit that top-p keeps in each row. Equal logits are kept or removed together."""
    normaliser = logits.logsumexp(-1, keepdim=True)

    def search(rows: Tensor | slice, width: int) -> tuple[Tensor, Tensor]:
        best = logits[rows].topk(width).values
        short_of_mass = ((best - normaliser[rows]).double().exp().cumsum(-1) < top_p).sum(-1, keepdim=True)
        return best.gather(-1, short_of_mass.clamp(max=width - 1)), short_of_mass[:, 0] == width

    # The nucleus is nearly always small, so only the rows where it is not pay for a full sort.
    floor, unfinished = search(slice(None), min(_NUCLEUS_GUESS, logits.shape[-1]))
    if unfinished.any():
        floor[unfinished] = search(unfinished, logits.shape[-1])[0]
    return floor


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
