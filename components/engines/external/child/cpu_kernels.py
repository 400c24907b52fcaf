"""Plain torch for kernels that both engines lack on a CPU. Activations are not rounded to FP8, as a GPU's would be."""

from torch import Tensor
from torch.nn.functional import linear, silu

_BLOCK = 128


def dequantise(weight: Tensor, scales: Tensor, like: Tensor) -> Tensor:
    return (weight.float() * scales.repeat_interleave(_BLOCK, -1).repeat_interleave(_BLOCK, -2)).to(like.dtype)


def mix_experts(x: Tensor, gate_up: Tensor, down: Tensor, shares: Tensor, experts: Tensor) -> Tensor:
    """Each row's SwiGLU `experts`, weighted by their `shares`."""
    output = x.new_zeros(x.shape)
    for expert in experts.unique().tolist():
        rows, places = (experts == expert).nonzero(as_tuple=True)
        gate, up = linear(x[rows], gate_up[expert]).chunk(2, -1)
        output.index_add_(0, rows, (linear(silu(gate) * up, down[expert]) * shares[rows, places, None]).to(x.dtype))
    return output
