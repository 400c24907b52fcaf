"""RMS norms and SwiGLU that keep less for the backward pass than autograd does, and are compiled on a GPU.

They stand in for the layers whose code is the same as Llama's, which transformers repeats in most families.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm


def _norm(rows: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = rows.to(torch.float32, copy=True)
    scale = torch.linalg.vector_norm(wide, dim=-1, keepdim=True).square_().div_(rows.shape[-1]).add_(eps).rsqrt_()
    return weight * wide.mul_(scale).to(rows.dtype), scale


def _norm_backward(gradient: Tensor, rows: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    normed, wide = rows.to(torch.float32, copy=True).mul_(scale), gradient.to(torch.float32, copy=True)
    product, weight = wide * normed, weight.float()
    grad_weight, overlap = product.sum(0), product.mul_(weight).mean(-1, keepdim=True)
    return wide.mul_(weight).addcmul_(normed, overlap, value=-1).mul_(scale).to(rows.dtype), grad_weight


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate).mul_(up)


def _swiglu_backward(gradient: Tensor, gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return torch.ops.aten.silu_backward(gradient * up, gate), _swiglu(gate, gradient)


class Pointwise(NamedTuple):
    """The forward and backward functions, on [rows, width] tensors that autograd does not track."""

    norm: Callable[..., tuple[Tensor, Tensor]] = _norm
    norm_backward: Callable[..., tuple[Tensor, Tensor]] = _norm_backward
    swiglu: Callable[..., Tensor] = _swiglu
    swiglu_backward: Callable[..., tuple[Tensor, Tensor]] = _swiglu_backward


EAGER = Pointwise()


@cache
def compiled() -> Pointwise:
    return Pointwise._make(torch.compile(function, dynamic=True) for function in EAGER)


def rms_norm(hidden: Tensor, weight: Tensor, eps: float, kernels: Pointwise) -> Tensor:
    if torch.is_grad_enabled():
        return _Norm.apply(hidden, weight, eps, kernels)
    return kernels.norm(_rows(hidden), weight.detach(), eps)[0].view(hidden.shape)


def swiglu(gate: Tensor, up: Tensor, kernels: Pointwise) -> Tensor:
    if torch.is_grad_enabled():
        return _SwiGlu.apply(gate, up, kernels)
    return kernels.swiglu(_rows(gate), _rows(up)).view(gate.shape)


def replaceable_layers(module: nn.Module) -> dict[nn.Module, Callable[..., Tensor]]:
    layers: dict[nn.Module, Callable[..., Tensor]] = {}
    for layer in module.modules():
        if _has_code_of(layer, LlamaRMSNorm):
            layers[layer] = _norm_forward
        elif _has_code_of(layer, LlamaMLP) and type(layer.act_fn) in (nn.SiLU, SiLUActivation):
            layers[layer] = _mlp_forward
    return layers


def replace_layers(module: nn.Module, kernels: Pointwise) -> None:
    for layer, forward in replaceable_layers(module).items():
        layer.forward = partial(forward, layer, kernels)


def _has_code_of(layer: nn.Module, kind: type[nn.Module]) -> bool:
    code, other = getattr(type(layer).forward, "__code__", None), kind.forward.__code__
    return all(getattr(code, part, None) == getattr(other, part) for part in ("co_code", "co_names", "co_consts"))


def _norm_forward(layer: Any, kernels: Pointwise, hidden_states: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # The whole layer is being compiled, which fuses more.
        return type(layer).forward(layer, hidden_states)
    return rms_norm(hidden_states, layer.weight, layer.variance_epsilon, kernels)


def _mlp_forward(layer: Any, kernels: Pointwise, hidden_states: Tensor) -> Tensor:
    if torch.compiler.is_compiling():
        return type(layer).forward(layer, hidden_states)
    return layer.down_proj(swiglu(layer.gate_proj(hidden_states), layer.up_proj(hidden_states), kernels))


def _rows(values: Tensor) -> Tensor:
    """Flatten to detached, contiguous rows, since compiled code is specific to both properties."""
    return values.contiguous().view(-1, values.shape[-1]).detach()


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, eps: float, kernels: Pointwise) -> Tensor:
        output, scale = kernels.norm(_rows(hidden), weight.detach(), eps)
        ctx.kernels = kernels
        ctx.save_for_backward(hidden, weight, scale)
        return output.view(hidden.shape).detach()  # A model could not change a plain view in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, weight, scale = ctx.saved_tensors
        grad_rows, grad_weight = ctx.kernels.norm_backward(_rows(gradients[0]), _rows(hidden), weight.detach(), scale)
        return grad_rows.view(hidden.shape), grad_weight, None, None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, kernels: Pointwise) -> Tensor:
        ctx.kernels = kernels
        ctx.save_for_backward(gate, up)
        return kernels.swiglu(_rows(gate), _rows(up)).view(gate.shape)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = ctx.kernels.swiglu_backward(_rows(gradients[0]), _rows(gate), _rows(up))
        return grad_gate.view(gate.shape), grad_up.view(up.shape), None
