"""The entry point that runs vLLM's CUDA wheel on a CPU, with torch code in place of the CPU kernels that it lacks.

vLLM's other ranks import this module as their main module, so they get the same patches.
"""

import os

os.environ |= {"TRITON_INTERPRET": "1", "TORCHDYNAMO_DISABLE": "1"}  # Both are read on import.
os.environ["VLLM_MXFP8_EMULATION_DEQUANT_AT_LOAD"] = "0"  # MXFP8 weights then stay as a GPU holds them.

from . import torchvision_fix  # noqa: F401

# isort: split
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear
from triton.runtime import interpreter
from vllm import _cpu_ops
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.kernels.linear.scaled_mm.cpu import CPUFp8BlockScaledMMKernel
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.quantization.fp8 import Fp8Config
from vllm.model_executor.layers.quantization.modelopt import ModelOptMxFp8Config, ModelOptMxFp8FusedMoE
from vllm.model_executor.layers.quantization.utils.mxfp8_utils import dequant_mxfp8_to_bf16
from vllm.model_executor.models import registry
from vllm.platforms import PlatformEnum
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, MLACommonBackend
from vllm.v1.attention.backends.registry import AttentionBackendEnum
from vllm.v1.sample.ops import topk_topp_sampler
from vllm.v1.worker.gpu.sample import logprob, sampler
from vllm.v1.worker.gpu.spec_decode.ngram.speculator import NgramGPUSpeculator

from ..vllm_driver import main
from . import vllm_recurrent  # noqa: F401
from .kernels import ACTIVATIONS, Experts, attend, dequantise
from .vllm_images import in_one_image


def store(key: Tensor, value: Tensor, keys: Tensor, values: Tensor, slots: Tensor, *_: Any, **__: Any) -> None:
    """Write keys and values to the caches, which are [block, head, offset, feature]. A negative slot is padding."""
    (rows,) = (slots >= 0).nonzero(as_tuple=True)
    blocks, offsets = slots[rows] // keys.shape[2], slots[rows] % keys.shape[2]
    keys[blocks, :, offsets], values[blocks, :, offsets] = key[rows], value[rows]


def attend_pages(query: Tensor, key_cache: Tensor, value_cache: Tensor, output: Tensor, **given: Any) -> None:
    if given["softcap"] or given["alibi_slopes"] is not None:
        raise NotImplementedError("on a CPU, attention has no soft cap or ALiBi")
    starts, window = given["query_start_loc"].tolist(), given["sliding_window"]
    for row, length in enumerate(given["seq_lens"].tolist()):
        span = slice(starts[row], starts[row + 1])
        blocks = given["block_table"][row, : -(-length // key_cache.shape[2])]
        keys, values = (x[blocks].transpose(0, 1).flatten(1, 2)[:, :length] for x in (key_cache, value_cache))
        asking, earlier = torch.arange(length - len(query[span]), length), torch.arange(length)
        distance = asking[:, None] - earlier
        seen = ((distance >= 0) | in_one_image(row, asking, earlier)) & (distance < (window if window > 0 else length))
        mixed = attend(query[span].transpose(0, 1), keys, values, seen, given["scale"], given["s_aux"])
        output[span] = mixed.transpose(0, 1)


def attend_latents(output: Tensor, query: Tensor, cache: Tensor, scale: float, blocks: Tensor, lengths: Tensor) -> None:
    """Decode with latent attention, whose values are the first features of its keys."""
    for row, length in enumerate(lengths.tolist()):
        keys = cache[blocks[row]].view(1, -1, cache.shape[-1])[:, :length]
        seen = torch.ones(1, length, dtype=torch.bool)
        output[row] = attend(query[row, :, None], keys, keys[..., : output.shape[-1]], seen, scale, None)[:, 0]


def plain_experts(output: Tensor, x: Tensor, up: Tensor, down: Tensor, *rest: Any) -> None:
    up_bias, down_bias, router_weights, chosen, activation, _, is_weighted = rest
    router_weights = torch.ones_like(router_weights) if is_weighted else router_weights
    output.copy_(Experts(up, down, activation, up_bias, down_bias).mix(x, router_weights, chosen))


def mx_experts(self: Any, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any) -> Tensor:
    up = dequant_mxfp8_to_bf16(layer.w13_weight, layer.w13_weight_scale).to(x.dtype)
    down = dequant_mxfp8_to_bf16(layer.w2_weight, layer.w2_weight_scale).to(x.dtype)
    return Experts(up, down, layer.activation.value).mix(x, topk_weights, topk_ids)


def fp8_experts(output: Tensor, x: Tensor, gate_up: Tensor, down: Tensor, *rest: Any) -> None:
    router_weights, experts, _, gate_up_scales, down_scales, *_, activation = rest
    if activation != _cpu_ops.CPUActMethod.SILU_AND_MUL:
        raise NotImplementedError("on a CPU, experts are SwiGLU")
    weights = dequantise(gate_up, gate_up_scales, x), dequantise(down, down_scales, x)
    output.copy_(Experts(*weights).mix(x, router_weights, experts))


def fp8_linear(x: Tensor, weight: Tensor, scales: Tensor, _: Any, bias: Tensor | None, *__: Any) -> Tensor:
    return linear(x, dequantise(weight, scales, x), bias)


def allow_experts_without_gates() -> None:
    """Pass over the last check of a layer's configuration, which refuses such experts on a CPU."""
    check = FusedMoEConfig.__post_init__

    def lenient(self: Any) -> None:
        try:
            check(self)
        except NotImplementedError as error:
            if "is_act_and_mul=False" not in str(error):
                raise

    FusedMoEConfig.__post_init__ = lenient


def attend_with_triton_over_fp8() -> None:
    """Use the GPU's attention for an FP8 cache, in Triton's interpreter. The CPU's has no scales for each token."""
    choose, convert = CpuPlatform.get_attn_backend_cls, interpreter._convert_float

    def backend(selected: Any, attn_selector_config: Any, **named: Any) -> str:
        if attn_selector_config.kv_cache_dtype == "fp8_per_token_head":
            return AttentionBackendEnum.TRITON_ATTN.get_path()
        return choose(selected, attn_selector_config, **named)

    def exact(values: Any, source: Any, target: Any, rounding: Any) -> Any:
        if source.is_fp32() and target.is_fp8e4nv():  # The interpreter does not round to the nearest.
            return torch.tensor(values).to(torch.float8_e4m3fn).view(torch.uint8).numpy()
        return convert(values, source, target, rounding)

    CpuPlatform.get_attn_backend_cls, interpreter._convert_float = staticmethod(backend), exact


def draft_ngrams(self: Any, input_batch: Any, *_: Any, dummy_run: bool = False, **__: Any) -> Tensor:
    """Draft what followed the latest of the longest n-gram matches, or else repeat the last token."""
    for index, row in enumerate(() if dummy_run else input_batch.idx_mapping.tolist()):
        ids = self.req_states.all_token_ids.gpu[row, : int(self.req_states.total_len.gpu[row])].tolist()
        ends = (
            end
            for size in range(self.max_n, self.min_n - 1, -1)
            for end in range(len(ids) - 1, size - 1, -1)
            if ids[end - size : end] == ids[-size:]
        )
        count = self.num_speculative_steps
        self.drafts[index] = torch.tensor((ids[next(ends, len(ids)) :] + ids[-1:] * count)[:count])
    return self.drafts[: input_batch.num_reqs]


def draw(
    logits: Tensor, rows: Tensor, temperatures: Tensor, seeds: Tensor, positions: Tensor, *_: Any, **given: Any
) -> Tensor:
    """Sample with Gumbel noise keyed by seed and position, as vLLM's kernel does. Triton's interpreter is too slow."""
    tokens = []
    for scores, row, position in zip(logits.float(), rows.tolist(), positions.tolist(), strict=True):
        if temperature := float(temperatures[row]):
            uniforms = np.random.default_rng([int(seeds[row]) % 2**64, position]).random(len(scores))
            scores = scores / (temperature if given["apply_temperature"] else 1) - (-torch.tensor(uniforms).log()).log()
        tokens.append(scores.argmax())
    return torch.stack(tokens)


def speed_up_interpreter() -> None:
    """Stop Triton's interpreter, which runs vLLM's bookkeeping, from repatching on each call and checking each sum."""
    patch, seen = interpreter._patch_lang, set()

    def patch_once(function: Any) -> Any:
        if function not in seen:
            seen.add(function)
            patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)


speed_up_interpreter()
attend_with_triton_over_fp8()
allow_experts_without_gates()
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
_cpu_ops.cpu_attention_with_kv_cache = attend_pages
_cpu_ops.mla_decode_kvcache_cpu = attend_latents
CustomOp.enabled = classmethod(lambda cls: False)  # Norms, rotations and activations then use their torch code.
cpu_moe.cpu_prepack_moe_weight = lambda weight, isa: weight
cpu_moe.cpu_fused_moe = plain_experts
cpu_moe.fused_experts_cpu = fp8_experts
cpu_moe.CPUUnquantizedExperts.output_alignment = 1
cpu_moe.CPUUnquantizedExperts._supports_no_act_and_mul = staticmethod(lambda: True)
cpu_moe.CPUUnquantizedExperts._supports_activation = staticmethod(lambda activation: activation.value in ACTIVATIONS)
MLACommonBackend.get_supported_head_sizes = CPUMLABackend.get_supported_head_sizes = staticmethod(
    list
)  # Empty means any.
cpu_moe.CPUExpertsFp8._supports_current_device = staticmethod(lambda: True)
cpu_moe.CPUExpertsFp8._supports_quant_scheme = staticmethod(lambda *_: True)
CPUFp8BlockScaledMMKernel.is_supported = staticmethod(lambda *_, **__: (True, None))
Fp8Config.get_supported_act_dtypes = staticmethod(lambda: [torch.bfloat16, torch.float32])
ModelOptMxFp8Config.get_supported_act_dtypes = staticmethod(Fp8Config.get_supported_act_dtypes)
ModelOptMxFp8FusedMoE.apply = mx_experts
linear_kernels._POSSIBLE_MXFP8_KERNELS[PlatformEnum.CPU] = [linear_kernels.EmulationMxfp8LinearKernel]
NgramGPUSpeculator.propose = draft_ngrams
sampler.gumbel_sample = draw
logprob.compute_token_logprobs = lambda logits, ids: logits.float().log_softmax(-1).gather(1, ids.long())
topk_topp_sampler.HAS_TRITON = False

if __name__ == "__main__":
    main()
