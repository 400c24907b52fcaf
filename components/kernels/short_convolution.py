"""The causal convolution of a recurrent layer in plain operators, which keeps only its input for the backward pass."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu


def convolve(window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Map [runs, taps - 1 + tokens, channels] to the SiLU of its convolution, [runs, tokens, channels]."""
    return _Convolve.apply(window, weight, bias)


def _weighted_sum(window: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
    tokens = window.shape[1] - len(taps) + 1
    total = window[:, :tokens] * taps[0]
    for tap in range(1, len(taps)):
        total.addcmul_(window[:, tap : tap + tokens], taps[tap])
    return total if bias is None else total.add_(bias)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(window, weight, bias)
        return silu(_weighted_sum(window.float(), weight.float().T.contiguous(), bias), inplace=True).to(window.dtype)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        (window, weight, bias), (_, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        wide, taps = window.float(), weight.float().T.contiguous()
        gradient = torch.ops.aten.silu_backward(gradients[0].float(), _weighted_sum(wide, taps, bias))
        spans, grad_window = [slice(tap, tap + gradient.shape[1]) for tap in range(len(taps))], torch.zeros_like(wide)
        for span, tap in zip(spans, taps, strict=True):
            grad_window[:, span].addcmul_(gradient, tap)
        grad_weight = torch.stack([(gradient * wide[:, span]).sum((0, 1)) for span in spans], 1) if for_weight else None
        return grad_window, grad_weight, gradient.sum((0, 1)) if for_bias else None
