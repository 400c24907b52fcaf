"""The kernels of flash-linear-attention, mamba-ssm and causal-conv1d, in the form of those in `scan.py`.

Each scan takes a gradient for its final state and gives one for its initial state, which a fork needs. Each function
imports its package, since all of them are optional and need a GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from pawl.components.kernels.recurrence import RecurrentLayer
from pawl.components.kernels.scan import ScanInputs, with_skip

_MAMBA_CHUNK = 128


def fla_gated_delta(layer: RecurrentLayer, inputs: ScanInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    query, key, value, time_step, strength = inputs
    options = {"initial_state": state, "output_final_state": True, "use_qk_l2norm_in_kernel": True}
    return chunk_gated_delta_rule(query, key, value, g=layer.decay_rate * time_step, beta=strength, **options)


def fla_mamba2(layer: RecurrentLayer, inputs: ScanInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Scan by linear attention with one decay for each head, which Mamba-2 is a case of."""
    from fla.ops.simple_gla import chunk_simple_gla

    query, key = (x.repeat_interleave(layer.shape.heads // layer.shape.key_heads, 2) for x in inputs[:2])
    written = (inputs.value * inputs.strength[..., None]).to(key.dtype)
    options = {"scale": 1.0, "initial_state": state, "output_final_state": True}
    output, final = chunk_simple_gla(query, key, written, g=layer.decay_rate * inputs.time_step, **options)
    return with_skip(layer, output, inputs.value), final


def mamba_ssm_mamba2(layer: RecurrentLayer, inputs: ScanInputs, state: Tensor) -> tuple[Tensor, Tensor]:
    """Scan with the time step as the strength. This package holds a state transposed."""
    from mamba_ssm.ops.triton.ssd_combined import mamba_chunk_scan_combined

    query, key, value, time_step, _ = inputs
    options = {"D": layer.skip, "initial_states": state.mT.contiguous(), "return_final_states": True}
    output, final = mamba_chunk_scan_combined(value, time_step, layer.decay_rate, key, query, _MAMBA_CHUNK, **options)
    return output, final.mT


def causal_conv1d(window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    from causal_conv1d import causal_conv1d_fn

    return causal_conv1d_fn(window.mT, weight, bias, activation="silu").mT[:, weight.shape[1] - 1 :]


def fla_convolution(window: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    from fla.modules.causal_conv1d import causal_conv1d as convolve

    return convolve(window, weight, bias, activation="silu")[0][:, weight.shape[1] - 1 :]


class LibraryKernel(NamedTuple):
    module: str  # The top-level module that must be installed.
    distribution: str
    function: Callable[..., Any]


# In order of preference.
SCANS = {
    "gated_delta": [LibraryKernel("fla", "fla-core", fla_gated_delta)],
    "mamba2": [LibraryKernel("mamba_ssm", "mamba-ssm", mamba_ssm_mamba2), LibraryKernel("fla", "fla-core", fla_mamba2)],
}
CONVOLUTIONS = [
    LibraryKernel("causal_conv1d", "causal-conv1d", causal_conv1d),
    LibraryKernel("fla", "fla-core", fla_convolution),
]
