"""vLLM's CUDA wheel on a CPU: torch stands in for the CPU kernels that the wheel lacks.

Only an environment made with `--cpu` starts from here. vLLM's other ranks import this module too, as their main one.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}  # Both are read on import.

from . import cpu_torchvision  # noqa: F401

# isort: split
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from triton.runtime import interpreter
from vllm import _cpu_ops
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.models import registry
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import logprob, sampler
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from .cpu_kernels import dequantise, mix_experts
from .vllm_driver import main


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
    """The caches are [block, head, offset, feature]. A negative slot is padding."""
    (rows,) = (slots >= 0).nonzero(as_tuple=True)
    blocks, offsets = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[blocks, :, offsets], values[blocks, :, offsets] = key[rows], value[rows]


def attend(query: Tensor, key_cache: Tensor, value_cache: Tensor, output: Tensor, **given: Any) -> None:
    if given["softcap"] or given["alibi_slopes"] is not None or given["s_aux"] is not None:
        raise NotImplementedError("on a CPU, attention has no soft cap, ALiBi or sinks")
    starts, window = given["query_start_loc"].tolist(), given["sliding_window"]
    for row, length in enumerate(given["seq_lens"].tolist()):
        own, blocks = slice(starts[row], starts[row + 1]), given["block_table"][row, : -(-length // key_cache.shape[2])]
        keys, values = (x[blocks].transpose(0, 1).flatten(1, 2)[None, :, :length] for x in (key_cache, value_cache))
        distance = torch.arange(length - len(query[own]), length)[:, None] - torch.arange(length)
        seen = (distance >= 0) & (distance < (window if window > 0 else length))
        queries = query[own].transpose(0, 1)[None]
        mixed = scaled_dot_product_attention(queries, keys, values, seen, scale=given["scale"], enable_gqa=True)
        output[own] = mixed[0].transpose(0, 1)


def plain_experts(output: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> None:
    bias, _, shares, experts, activation, _, is_weighted = rest
    if bias is not None or activation != "silu" or is_weighted:
        raise NotImplementedError("on a CPU, experts are SwiGLU without a bias")
    output.copy_(mix_experts(x, gate_up, down, shares, experts))


def fp8_experts(output: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> None:
    shares, experts, _, gate_up_scales, down_scales, *_, activation = rest
    if activation != _cpu_ops.CPUActMethod.SILU_AND_MUL:
        raise NotImplementedError("on a CPU, experts are SwiGLU")
    weights = dequantise(gate_up, gate_up_scales, x), dequantise(down, down_scales, x)
    output.copy_(mix_experts(x, *weights, shares, experts))


def fp8_linear(x: Tensor, weight: Tensor, scales: Tensor, _: Any, bias: Tensor | None, *__: Any) -> Tensor:
    return linear(x, dequantise(weight, scales, x), bias)


def draft_ngrams(self: Any, input_batch: Any, *_: Any, dummy_run: bool = False, **__: Any) -> Tensor:
    """What followed the latest of the longest matches, or else the last token again."""
    for place, row in enumerate(() if dummy_run else input_batch.idx_mapping.tolist()):
        ids = self.req_states.all_token_ids.gpu[row, : int(self.req_states.total_len.gpu[row])].tolist()
        ends = (
            end
            for size in range(self.max_n, self.min_n - 1, -1)
            for end in range(len(ids) - 1, size - 1, -1)
            if ids[end - size : end] == ids[-size:]
        )
        count = self.num_speculative_steps
        self.drafts[place] = torch.tensor((ids[next(ends, len(ids)) :] + ids[-1:] * count)[:count])
    return self.drafts[: input_batch.num_reqs]


def draw(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, *_: Any, **given: Any
) -> Tensor:
    """Gumbel sampling keyed by seed and position, as vLLM's kernel is. Triton's interpreter is too slow for that."""
    tokens = []
    for scores, row, position in zip(logits.float(), rows.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[row]):
            uniforms = np.random.default_rng([int(seeds[row]) % 2**64, position]).random(len(scores))
            scores = scores / (temperature if given["apply_temperature"] else 1) - (-torch.tensor(uniforms).log()).log()
        tokens.append(scores.argmax())
    return torch.stack(tokens)


def hasten_interpreter() -> None:
    """Triton's interpreter runs vLLM's bookkeeping. It would patch its language for each call, and check each sum."""
    patch, seen = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        if function not in seen:
            seen.add(function)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


hasten_interpreter()
registry._run_in_subprocess = lambda inspect: inspect()  # A fresh process could not import torchvision.
vars(torch.cpu)["_is_amx_tile_supported"] = lambda: False  # Or vLLM would choose kernels for AMX.
vars(torch.ops._C).update(
    init_cpu_memory_env=lambda nodes: None,
    convert_weight_packed=lambda weight: weight.data,
    gelu_quick=None,  # Qwen2-VL's tower asks for it as it is built, and never runs.
    fp8_scaled_mm_cpu=fp8_linear,
)
_cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_cpu_ops.cpu_attn_reshape_and_cache = store
_cpu_ops.cpu_attention_with_kv_cache = attend
CustomOp.enabled = classmethod(lambda cls: False)  # Norms, rotations and activations then use their torch code.
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
cpu_moe.cpu_fused_moe = plain_experts
cpu_moe.fused_experts_cpu = fp8_experts
cpu_moe.CPUUnquantizedExperts.output_alignment = 1
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.CPUExpertsFp8._supports_quant_scheme = staticmethod(lambda *_: True)
CPUFp8BlockScaledMMKernel.is_supported = staticmethod(lambda *_, **__: (True, None))
Fp8Config.get_supported_act_dtypes = staticmethod(lambda: [torch.bfloat16, torch.float32])
NgramGPUSpeculator.propose = draft_ngrams
sampler.gumbel_sample = draw
logprob.compute_token_logprobs = lambda logits, ids: logits.float().log_softmax(-1).gather(1, ids.long())
topk_topp_sampler.HAS_TRITON = False

if __name__ == "__main__":
    main()
