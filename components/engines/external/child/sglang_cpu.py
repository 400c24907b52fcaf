"""SGLang's CUDA wheel on a CPU: its own torch code stands in for the compiled kernels, which are not installed.

Only an environment made with `--cpu` starts from here. SGLang's other processes import this module as their main one.
"""

import os

os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Read on import.

import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from . import cpu_torchvision  # noqa: F401
from .cpu_kernels import dequantise, mix_experts
from .serving import serve
from .sglang_driver import SglangDriver, run_scheduler


class AbsentKernels:
    """Lets `sgl_kernel` be imported, as many modules do. Calling anything in it is an error."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_ours = name.partition(".")[0] == "sgl_kernel" and name != "sgl_kernel.scalar_type"  # That one is optional.
        return ModuleSpec(name, self, is_package=True) if is_ours else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None: ...

    def exec_module(self, module: ModuleType) -> None:
        def absent(name: str) -> Any:
            def call(*_: Any, **__: Any) -> NoReturn:
                raise NotImplementedError(f"this model needs {module.__name__}.{name}, which needs a GPU")

            if name.startswith("__"):
                raise AttributeError(name)
            return call

        vars(module)["__getattr__"] = absent


def hash_columns(seeds: Tensor, positions: Tensor, columns: Tensor) -> Tensor:
    """32 random bits for each token, keyed by seed and position."""
    keys = zip(seeds.tolist(), positions.tolist(), strict=True)
    return torch.from_numpy(np.stack([np.random.default_rng(key).integers(2**32, size=len(columns)) for key in keys]))


def fp8_linear(_: Any, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear(x, dequantise(layer.weight, layer.weight_scale_inv, x), bias)


def fp8_experts(self: Any, layer: Any, dispatch_output: Any) -> Any:
    from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput

    if self.moe_runner_config.activation != "silu":
        raise NotImplementedError("on a CPU, experts are SwiGLU")
    x, (shares, experts, _) = dispatch_output.hidden_states, dispatch_output.topk_output
    gate_up = dequantise(layer.w13_weight, layer.w13_weight_scale_inv, x)
    down = dequantise(layer.w2_weight, layer.w2_weight_scale_inv, x)
    return StandardCombineInput(hidden_states=mix_experts(x, gate_up, down, shares, experts))


def run_cpu_scheduler(*arguments: Any, **named: Any) -> None:
    from sglang.srt.layers import sampler
    from sglang.srt.layers.moe.topk import TopK
    from sglang.srt.layers.quantization import fp8
    from sglang.srt.utils import numa_utils

    sampler.murmur_hash32 = hash_columns
    TopK.forward_cpu = TopK.forward_native
    numa_utils.init_threads_binding = lambda **_: None  # It wants a memory node for each rank.
    fp8._is_cpu = False  # It then keeps FP8 weights as it does on a GPU, and does not pack them for AMX.
    fp8.Fp8LinearMethod.apply, fp8.Fp8MoEMethod.apply = fp8_linear, fp8_experts
    fp8.Fp8Config.get_supported_act_dtypes = staticmethod(lambda: [torch.bfloat16, torch.float32])
    run_scheduler(*arguments, **named)


sys.meta_path.append(AbsentKernels())
vars(torch.cpu)["_is_amx_tile_supported"] = lambda: False  # Or SGLang would call kernels for AMX.

if __name__ == "__main__":
    serve(partial(SglangDriver, scheduler=run_cpu_scheduler))
