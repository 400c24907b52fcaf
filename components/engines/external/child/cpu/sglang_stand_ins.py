"""The entry point that runs SGLang's CUDA wheel on a CPU, with torch code in place of its compiled kernels.

SGLang's other processes import this module as their main module, so they get the same patches.
"""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Read on import.

import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from . import torchvision_fix  # noqa: F401

# isort: split
from ..serving import serve
from ..sglang_driver import SglangDriver, run_scheduler
from .kernels import Experts, dequantise


def absent_kernel(name: str) -> Callable[..., NoReturn]:
    """Return a function that raises an error, for a compiled kernel that SGLang imports and may never call."""

    def call(*_: Any, **__: Any) -> NoReturn:
        raise NotImplementedError(f"this model needs sgl_kernel's {name}, which needs a GPU")

    if name.startswith("__"):
        raise AttributeError(name)
    return call


class AbsentOperators:
    def __getattr__(self, name: str) -> Callable[..., NoReturn]:
        if not name.endswith("_cpu"):  # SGLang tests for some of the others.
            raise AttributeError(name)
        return absent_kernel(name)


class AbsentKernels:
    """An import hook for a fake `sgl_kernel`, which many modules import."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type"  # That one is optional.
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = absent_kernel


def hash_columns(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """Return 32 random bits for each token, keyed by seed and position."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    return torch.from_numpy(np.stack([np.random.default_rng(key).integers(2**32, size=len(columns)) for key in keys]))


def fp8_linear(_: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear(x, dequantise(layer.weight, layer.weight_scale_inv, x), bias)


def plain_experts(layer: Any, x: Tensor, routing: Any, config: Any, *weights: Tensor) -> Tensor:
    """Mix a layer's experts. `weights` replace the layer's own."""
    router_weights, chosen, _ = routing
    if config.apply_router_weight_on_input:
        x, router_weights = x * router_weights.to(x.dtype), torch.ones_like(router_weights)
    if not config.is_gated:  # Nemotron-H leaves this to the kernel. On a CPU, the other models scale for themselves.
        router_weights = router_weights * (config.routed_scaling_factor or 1)
    activation = "swigluoai" if config.gemm1_alpha else config.activation + ("" if config.is_gated else "_no_mul")
    up, down = weights or (layer.w13_weight, layer.w2_weight)
    biases = getattr(layer, "w13_weight_bias", None), getattr(layer, "w2_weight_bias", None)
    return Experts(up, down, activation, *biases).mix(x, router_weights, chosen)


def fp8_experts(self: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    x, routing = dispatch_output.hidden_states, dispatch_output.topk_output
    up = dequantise(layer.w13_weight, layer.w13_weight_scale_inv, x)
    down = dequantise(layer.w2_weight, layer.w2_weight_scale_inv, x)
    return StandardCombineInput(hidden_states=plain_experts(layer, x, routing, self.moe_runner_config, up, down))


def run_cpu_scheduler(*arguments: Any, **named: Any) -> None:
    from sglang.srt.layers import sampler
    from sglang.srt.layers.moe import fused_moe_native
    from sglang.srt.layers.moe.topk import TopK
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.state_capturer import base as capturing
    from sglang.srt.utils import numa_utils

    from . import sglang_layers  # noqa: F401

    fused_moe_native.moe_forward_native = plain_experts
    capturing.ALLOC_MEMORY_FUNCS["cpu"] = lambda shape, dtype, **_: torch.empty(shape, dtype=dtype)  # Not pinned.
    sampler.murmur_hash32 = hash_columns
    TopK.forward_cpu = TopK.forward_native
    numa_utils.init_threads_binding = lambda **_: None  # It wants a memory node for each rank.
    fp8._is_cpu = False  # It then keeps FP8 weights as it does on a GPU, and does not pack them for AMX.
    fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = fp8_linear, fp8_experts
    fp8.Fp8Config.get_supported_act_dtypes = staticmethod(lambda: [torch.bfloat16, torch.float32])
    run_scheduler(*arguments, **named)


sys.meta_path.append(AbsentKernels())
vars(torch.ops)["sgl_kernel"] = AbsentOperators()
vars(torch.cpu)["_is_amx_tile_supported"] = lambda: False  # Or SGLang would call kernels for AMX.

if __name__ == "__main__":
    from sglang.srt.arg_groups import model_hook

    # It checks that Gemma 4 and gpt-oss get a back end with windows and sinks, which `sglang_layers` provides.
    model_hook.attention_backends_of = lambda _: ("intel_amx", "intel_amx")
    serve(partial(SglangDriver, scheduler=run_cpu_scheduler))
