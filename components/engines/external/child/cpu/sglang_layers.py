"""Torch code in place of the kernels that SGLang has for LoRA and for certain families. Importing it installs them."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.kernels.ops.attention.fla.fused_norm_gate import FusedRMSNormGated
from sglang.srt.layers.attention import torch_native_backend
from sglang.srt.layers.attention.linear import gdn_backend
from sglang.srt.layers.attention.linear.kernels import gdn_triton
from sglang.srt.layers.attention.mamba import mamba
from sglang.srt.layers.layernorm import Gemma4RMSNorm
from sglang.srt.lora import layers as lora_layers
from sglang.srt.lora.backend import torch_backend
from sglang.srt.models import gemma4_causal, llama4, nemotron_h, qwen2_moe, qwen3_5
from sglang.srt.models.deepseek_common import attention_backend_handler as latent
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus

from .kernels import attend, convolve, delta_gates, delta_rule, mamba_scan, mamba_step, spans


def convolve_prompts(x: Tensor, weight: Tensor, bias: Tensor | None, *, conv_states: Tensor, **given: Any) -> Tensor:
    slots = given["cache_indices"]
    conv_states[slots[~given["has_initial_state"]]] = 0
    rows = zip(spans(given["query_start_loc"]), slots.tolist(), strict=True)
    return torch.cat([convolve(x.T[span], weight, bias, conv_states[slot]) for span, slot in rows]).T


def convolve_step(x: Tensor, states: Tensor, weight: Tensor, bias: Tensor | None, *_: Any, **given: Any) -> Tensor:
    rows = enumerate(given["conv_state_indices"].tolist())
    return torch.cat([convolve(x[row, None], weight, bias, states[slot]) for row, slot in rows])


def delta_prompts(*, g: Tensor, beta: Tensor, initial_state: Tensor, **given: Any) -> tuple[Tensor, None, None]:
    q, k, v = (given[name][0] for name in "qkv")
    rows = zip(spans(given["cu_seqlens"]), given["initial_state_indices"].tolist(), strict=True)
    outputs = [delta_rule(q[span], k[span], v[span], g[span], beta[span], initial_state[slot]) for span, slot in rows]
    return torch.cat(outputs)[None], None, None


def delta_step(*, a: Tensor, b: Tensor, initial_state_source: Tensor, **given: Any) -> Tensor:
    g, beta = delta_gates(given["A_log"], a, b, given["dt_bias"])
    return delta_prompts(g=g, beta=beta, initial_state=initial_state_source, **given)[0]


def scan_prompts(x: Tensor, dt: Tensor, rates: Tensor, b: Tensor, c: Tensor, **given: Any) -> tuple[None, Tensor, None]:
    rows, steps = spans(given["cu_seqlens"]), softplus(dt.float() + given["dt_bias"].float())
    if (states := given["initial_states"]) is None:
        states = torch.zeros(len(rows), *x.shape[2:], b.shape[-1], dtype=given["state_dtype"])
    for span, state in zip(rows, states, strict=True):
        given["out"][0, span] = mamba_scan(x[0, span], steps[0, span], rates, b[0, span], c[0, span], given["D"], state)
    return None, states, None


def scan_step(state: Tensor, *inputs: Tensor, **given: Any) -> None:
    mamba_step(state, *inputs, dt_bias=given["dt_bias"], slots=given["state_batch_indices"], out=given["out"])


def with_sinks(forward: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Let a method of the torch attention back end take sinks, by replacing the function that it attends with."""

    def run(*arguments: Any, sinks: Tensor | None = None, **named: Any) -> Tensor:
        def attend_batch_of_one(q: Tensor, k: Tensor, v: Tensor, attn_mask: Any, scale: float, **given: Any) -> Tensor:
            seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool) if attn_mask is None else attn_mask
            return attend(q[0], k[0], v[0], seen.tril() if given["is_causal"] else seen, scale, sinks)[None]

        torch_native_backend.scaled_dot_product_attention = attend_batch_of_one
        return forward(*arguments, **named)

    return run


def add_shared_expert(x: Tensor, gate: Tensor, shared: Tensor, output: Tensor) -> None:
    output += (x @ gate.view(-1, 1)).sigmoid() * shared


def llama4_attention(self: Any, positions: Tensor, hidden_states: Tensor, forward_batch: Any) -> Tensor:
    """Attend as SGLang does on a GPU. Elsewhere it drops the rotation, and rounds to bfloat16."""
    q, k, v = self.qkv_proj(hidden_states)[0].split([self.q_size, self.kv_size, self.kv_size], -1)
    if self.rotary_emb is not None:
        q, k = self.rotary_emb(positions, q, k)
    if self.qk_norm is not None:
        q, k = (self.qk_norm(x.reshape(-1, self.head_dim)).view(x.shape) for x in (q, k))
    if self.attn_temperature_tuning and not self.use_rope:
        q = self._mul_attn_scale(positions=positions, q=q)
    return self.o_proj(self.attn(q, k, v, forward_batch))[0]


def gemma_norm(self: Any, x: Tensor) -> Tensor:
    """Apply the weight even if it is no parameter, as a GPU does. A router keeps its scale there."""
    return (self._norm(x.float()) * (self.weight.float() + self.scale_shift)).to(x.dtype)


def gated_norm(self: Any, x: Tensor, gate: Tensor) -> Tensor:
    return (rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps) * silu(gate.float())).to(x.dtype)


class HostTorch:
    """torch, for modules that pass arguments which only a GPU takes."""

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def tensor(self, *arguments: Any, pin_memory: bool = False, **named: Any) -> Tensor:
        return torch.tensor(*arguments, **named)

    def zeros(self, *arguments: Any, pin_memory: bool = False, **named: Any) -> Tensor:
        return torch.zeros(*arguments, **named)

    def mm(self, a: Tensor, b: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
        return a.to(out_dtype) @ b.to(out_dtype)


for module in (lora_layers, torch_backend, nemotron_h):
    module.torch = HostTorch()
Tensor.pin_memory = lambda self: self  # type: ignore[method-assign,assignment,misc]
Gemma4RMSNorm.forward_native = gemma_norm
FusedRMSNormGated.forward = gated_norm
for module in (gdn_backend, mamba):
    vars(module).update(causal_conv1d_fn=convolve_prompts, causal_conv1d_update=convolve_step)
vars(mamba).update(causal_conv1d_fn_triton=convolve_prompts, causal_conv1d_update_triton=convolve_step)
vars(mamba).update(mamba_chunk_scan_combined=scan_prompts, selective_state_update=scan_step)
vars(gdn_triton).update(chunk_gated_delta_rule=delta_prompts, fused_sigmoid_gating_delta_rule_update=delta_step)
gdn_backend.fused_gdn_gating = delta_gates
backend = torch_native_backend.TorchNativeAttnBackend
backend.forward_extend, backend.forward_decode = with_sinks(backend.forward_extend), with_sinks(backend.forward_decode)
# These two models have plain torch code for devices that they do not know.
gemma4_causal._is_cpu = qwen3_5._is_cpu = False
qwen3_5._GDN_FUSED_QKVZBA_RATIOS = ()
qwen3_5.fused_sigmoid_mul = lambda x, gate, **_: x * gate.sigmoid().view(x.shape)
qwen2_moe.fused_gate_sigmoid_mul_add = add_shared_expert
llama4.Llama4Attention.forward = llama4_attention
# This back end attends only over the cache, so prompts too must use the absorbed weights.
latent.AttentionBackendRegistry.register("torch_native", latent._dispatch_mla_subtype)
