"""Plain torch for kernels that both engines lack on a CPU. Activations are not rounded to FP8, as a GPU's would be."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import conv1d, gelu, linear, silu, softplus

_BLOCK = 128


def dequantise(weight: Tensor, scales: Tensor, like: Tensor) -> Tensor:
    return (weight.float() * scales.repeat_interleave(_BLOCK, -1).repeat_interleave(_BLOCK, -2)).to(like.dtype)


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return activation(gate) * up


def _clamped_swiglu(x: Tensor) -> Tensor:
    gate, up = x[..., ::2].clamp(max=7), x[..., 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {  # By vLLM's names.
    "silu": partial(_gated, silu),
    "gelu": partial(_gated, gelu),
    "gelu_tanh": partial(_gated, partial(gelu, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
    "relu2_no_mul": lambda x: x.relu().square(),
}


@dataclass(frozen=True)
class Experts:
    """A layer's experts. Each tensor has one entry for each expert."""

    up: Tensor  # With the gate, if the activation has one.
    down: Tensor
    activation: str = "silu"
    up_bias: Tensor | None = None
    down_bias: Tensor | None = None

    def mix(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Return the sum of each row's `chosen` experts, scaled by the router's `weights`."""
        output = x.new_zeros(x.shape)
        for expert in chosen.unique().tolist():
            rows, choices = (chosen == expert).nonzero(as_tuple=True)
            up_bias, down_bias = (None if b is None else b[expert].to(x.dtype) for b in (self.up_bias, self.down_bias))
            inner = ACTIVATIONS[self.activation](linear(x[rows], self.up[expert], up_bias))
            mixed = linear(inner, self.down[expert], down_bias) * weights[rows, choices, None]
            output.index_add_(0, rows, mixed.to(x.dtype))
        return output


def attend(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """Attend over one sequence, whose tensors are [head, token, feature]. `seen` is [query, key]."""
    keys, values = (x.float().repeat_interleave(len(queries) // len(x), 0) for x in (keys, values))
    scores = (queries.float() @ keys.mT * scale).masked_fill(~seen, -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float()[:, None, None])
    return ((scores - total).exp() @ values).to(queries.dtype)


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, state: Tensor) -> Tensor:
    """Return the SiLU of a causal convolution of [token, channel]. `state` has the inputs before, and is updated."""
    inputs = torch.cat([state.to(x.dtype), x.T], 1)
    state.copy_(inputs[:, len(x) :])
    return silu(conv1d(inputs, weight.view(len(weight), 1, -1), bias, groups=len(weight))).T


def delta_gates(log_rates: Tensor, a: Tensor, b: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Return a gated delta-net's log decays and its writing strengths."""
    return -log_rates.float().exp() * softplus(a.float() + bias.float()), b.float().sigmoid()


def delta_rule(q: Tensor, k: Tensor, v: Tensor, log_decays: Tensor, strengths: Tensor, state: Tensor) -> Tensor:
    """Run the gated delta rule over [token, head, feature]. `state` is [head, value, key], and is updated."""
    q, k = (x.float().repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    memory, output = state.float(), torch.empty(v.shape, dtype=v.dtype)
    for t in range(len(v)):
        memory = memory * log_decays[t, :, None, None].exp()
        error = v[t, :, :, None] - memory @ k[t, :, :, None]
        memory = memory + strengths[t, :, None, None] * error * k[t, :, None]
        output[t] = (memory @ q[t, :, :, None])[..., 0] * q.shape[-1] ** -0.5
    state.copy_(memory)
    return output


def mamba_scan(x: Tensor, steps: Tensor, rates: Tensor, b: Tensor, c: Tensor, skip: Tensor, state: Tensor) -> Tensor:
    """Run Mamba 2 over [token, head, feature]. `state` is [head, feature, state], and is updated."""
    b, c = (y.float().repeat_interleave(x.shape[1] // y.shape[1], 1) for y in (b, c))
    memory, output = state.float(), torch.empty(x.shape, dtype=x.dtype)
    for t, step in enumerate(steps[..., None, None]):
        memory = memory * (step * rates[:, None, None]).exp() + step * x[t, :, :, None] * b[t, :, None]
        output[t] = (memory @ c[t, :, :, None])[..., 0] + skip[:, None] * x[t]
    state.copy_(memory)
    return output


def mamba_step(state: Tensor, *inputs: Tensor, dt_bias: Tensor, slots: Tensor, out: Tensor) -> None:
    """Advance each sequence by a token. The engines repeat each head's step, rate and skip for all its features."""
    x, dt, rates, b, c, skip = inputs
    steps = softplus(dt[..., 0].float() + dt_bias[:, 0].float())
    for row, slot in enumerate(slots.flatten().tolist()):
        one = slice(row, row + 1)
        out[one] = mamba_scan(x[one], steps[one], rates[:, 0, 0], b[one], c[one], skip[:, 0], state[slot])


def spans(starts: Tensor) -> list[slice]:
    """Return the rows of each sequence in a batch, from the row at which each starts and the end of the last."""
    bounds = starts.tolist()
    return list(map(slice, bounds, bounds[1:]))
