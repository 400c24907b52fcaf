"""Torch code in place of vLLM's CPU kernels for gated delta-net and Mamba layers. Importing it installs them."""

from typing import Any

import torch
from torch import Tensor
from vllm import _cpu_ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.layers.mamba.ops.cpu import causal_conv1d, gdn_attention
from vllm.utils.torch_utils import _resolve_layer_name

from .kernels import convolve, delta_gates, delta_rule, mamba_scan, mamba_step, spans


def gated_delta_net(qkv: Tensor, b: Tensor, a: Tensor, output: Tensor, layer_name: Any) -> None:
    context = get_forward_context()
    if context.attn_metadata is None:  # A pass that only measures memory.
        return
    layer = context.no_compile_layers[_resolve_layer_name(layer_name)]
    batch, (inputs_before, states) = context.attn_metadata[layer.prefix], layer.kv_cache[:2]
    if batch.spec_sequence_masks is not None:
        raise NotImplementedError("on a CPU, recurrent layers take no drafts")
    inputs_before = inputs_before if is_conv_state_dim_first() else inputs_before.mT
    log_decays, strengths = delta_gates(layer.A_log, a, b, layer.dt_bias)
    for row, span in enumerate(spans(batch.non_spec_query_start_loc)):
        slot = int(batch.non_spec_state_indices_tensor[row])
        if batch.has_initial_state is not None and not batch.has_initial_state[row]:
            inputs_before[slot], states[slot] = 0, 0
        mixed = convolve(qkv[span], layer.conv1d.weight, layer.conv1d.bias, inputs_before[slot])
        q, k, v = (x[0] for x in layer.rearrange_mixed_qkv(mixed))
        output[span] = delta_rule(q, k, v, log_decays[span], strengths[span], states[slot])


def convolve_step(x: Tensor, states: Tensor, weight: Tensor, bias: Tensor, _: Any, slots: Tensor, *__: Any) -> Tensor:
    rows = enumerate(slots.flatten().tolist())
    return torch.cat([convolve(x[row, None], weight, bias, states[slot]) for row, slot in rows])


def scan_prompts(output: Tensor, states: Tensor, *inputs: Any) -> None:
    x, steps, rates, b, c, skip, _, starts = inputs
    for span, state in zip(spans(starts), states, strict=True):
        output[span] = mamba_scan(x[span], steps[span], rates, b[span], c[span], skip, state)


def scan_step(state: Tensor, *arguments: Any) -> None:
    *inputs, _, dt_bias, _, slots, new_slots, _, output, accepted, _ = arguments
    if accepted is not None:
        raise NotImplementedError("on a CPU, recurrent layers take no drafts")
    if new_slots is not None:
        state[new_slots.flatten()], slots = state[slots.flatten()], new_slots
    mamba_step(state, *inputs, dt_bias=dt_bias, slots=slots, out=output)


gdn_attention.register_cpu_gdn_attention_ops()
vars(torch.ops.vllm)["cpu_gdn_attention_core"] = gated_delta_net
causal_conv1d.causal_conv1d_update_cpu_vec = convolve_step
_cpu_ops.causal_conv1d_weight_pack = lambda weight: weight[:, None]
_cpu_ops.mamba_chunk_scan_fwd_cpu = scan_prompts
_cpu_ops.selective_state_update_cpu = scan_step
