"""Giving values mean 0 and variance 1."""

import torch
from torch import Tensor

_LEAST_VARIANCE = 1e-8  # Keeps rounding from being blown up into a signal.


def whiten(values: Tensor, weights: Tensor, correction: int = 0) -> Tensor:
    """A `correction` of 1 uses the sample variance. With nothing to average, or no spread, the result is 0."""
    count = weights.sum()
    if not count:
        return torch.zeros_like(values)
    shifted = values - values[weights.argmax()]
    centred = shifted - (shifted * weights).sum() / count
    variance = (centred.square() * weights).sum() / (count - correction).clamp(min=1)
    return centred / variance.clamp(min=_LEAST_VARIANCE).sqrt()
