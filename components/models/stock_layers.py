"""The registry of stock layers that need more than Pawl's attention function to read a prefix tree.

A recurrent layer gets a forward pass that leaves the mixing of tokens to the pass's `Recurrence`. It calls the layer's
own projections and norm, so adapters, FP8 and sharding still apply. A pass without Pawl's keywords runs the stock code.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from pawl.components.kernels.recurrence import Recurrence, RecurrentInputs, RecurrentLayer, RecurrentShape

Keywords = dict[str, Any]
Mix = Callable[[RecurrentInputs], Tensor]


def _delta_shape(layer: Any) -> RecurrentShape:
    heads, widths = (layer.num_v_heads, layer.num_k_heads), (layer.head_k_dim, layer.head_v_dim)
    return RecurrentShape("gated_delta", *heads, *widths, layer.conv_kernel_size)


def _mamba_shape(layer: Any) -> RecurrentShape:
    heads, widths = (layer.num_heads, layer.n_groups), (layer.ssm_state_size, layer.head_dim)
    return RecurrentShape("mamba2", *heads, *widths, layer.conv_kernel_size)


def _qwen3_5(layer: Any, hidden: Tensor, mix: Mix) -> Tensor:
    projections = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    channels, gate, strength, time_step = (projection(hidden).squeeze(0) for projection in projections)
    return _gated_delta(layer, mix, channels, gate, strength, time_step)


def _qwen3_next(layer: Any, hidden: Tensor, mix: Mix) -> Tensor:
    parts = layer.fix_query_key_value_ordering(layer.in_proj_qkvz(hidden), layer.in_proj_ba(hidden))
    query, key, value, gate, strength, time_step = (x.squeeze(0).flatten(1) for x in parts)
    return _gated_delta(layer, mix, torch.cat([query, key, value], 1), gate, strength, time_step)


def _gated_delta(layer: Any, mix: Mix, channels: Tensor, gate: Tensor, strength: Tensor, time_step: Tensor) -> Tensor:
    mixed = mix(RecurrentInputs(channels, softplus(time_step.float() + layer.dt_bias), strength.float().sigmoid()))
    return layer.out_proj(_gated_norm(layer, mixed, gate.view(mixed.shape)).flatten(1)[None])


def _mamba(layer: Any, hidden: Tensor, mix: Mix) -> Tensor:
    sizes = layer.intermediate_size, layer.conv_dim, layer.num_heads
    gate, channels, time_step = layer.in_proj(hidden).squeeze(0).split(sizes, 1)
    time_step = softplus(time_step.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    mixed = mix(RecurrentInputs(channels, time_step, time_step))
    return layer.out_proj(_gated_norm(layer, mixed.flatten(1), gate).to(hidden.dtype)[None])


def _gated_norm(layer: Any, mixed: Tensor, gate: Tensor) -> Tensor:
    """Call the layer's norm, which would otherwise keep four float32 copies of its input for the backward pass."""
    if not torch.is_grad_enabled():
        return layer.norm(mixed, gate)
    return checkpoint(layer.norm, mixed, gate, use_reentrant=False, preserve_rng_state=False)


class _Positions(NamedTuple):
    """A stand-in for the cache, whose length Llama 4 adds to a token's index in the row to set its temperature."""

    positions: Tensor

    def get_seq_length(self, layer: int) -> Tensor:
        return self.positions - torch.arange(len(self.positions), device=self.positions.device)

    def update(self, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return key, value


def _with_positions(keywords: Keywords) -> Keywords:
    return {"cache": _Positions(keywords["position_ids"][0])}


def _with_attention_in_mask(keywords: Keywords) -> Keywords:
    """Serve a decoder layer that passes the mask on to its attention, but no keywords of ours."""
    return {"attention_mask": replace(keywords["attention_mask"], attention=keywords["pawl_attention"])}


class _Recurrent(NamedTuple):
    shape: Callable[[Any], RecurrentShape]
    forward: Callable[[Any, Tensor, Mix], Tensor]


# Both are keyed by the name of a class of transformers.
_RECURRENT = {
    "Qwen3NextGatedDeltaNet": _Recurrent(_delta_shape, _qwen3_next),
    "Qwen3_5GatedDeltaNet": _Recurrent(_delta_shape, _qwen3_5),
    "Qwen3_5MoeGatedDeltaNet": _Recurrent(_delta_shape, _qwen3_5),
    "NemotronHMamba2Mixer": _Recurrent(_mamba_shape, _mamba),
}
_MORE_KEYWORDS = {"Llama4TextDecoderLayer": _with_positions, "NemotronDecoderLayer": _with_attention_in_mask}


def recurrent_shapes_of(module: nn.Module) -> list[RecurrentShape]:
    """Return the shape of each recurrent layer that Pawl knows, in order. The module needs no weights."""
    return [_RECURRENT[_name(layer)].shape(layer) for layer in module.modules() if _name(layer) in _RECURRENT]


def sets_temperature_by_position(module: nn.Module) -> bool:
    """Return whether the module's layers are among those that this file gives their tokens' positions."""
    return any(_MORE_KEYWORDS.get(_name(layer)) is _with_positions for layer in module.modules())


def adapt_layers(module: nn.Module) -> None:
    """Replace `forward` in each of the module's layers that this file lists."""
    recurrent = (layer for layer in module.modules() if _name(layer) in _RECURRENT)
    for index, (layer, shape) in enumerate(zip(recurrent, recurrent_shapes_of(module), strict=True)):
        layer.forward = partial(_recurrent_forward, layer, _RECURRENT[_name(layer)], index, shape)
    for layer in module.modules():
        if _name(layer) in _MORE_KEYWORDS:
            layer.forward = partial(_forward_with, layer, _MORE_KEYWORDS[_name(layer)])


def _name(layer: nn.Module) -> str:
    """Return the name of the layer's class, unless it is a model's own code, which may differ under the same name."""
    return type(layer).__name__ if type(layer).__module__.startswith("transformers.models.") else ""


def _stock_forward(layer: Any, *args: Any, **keywords: Any) -> Any:
    return type(layer).forward(layer, *args, **keywords)


def _forward_with(layer: Any, more: Callable[[Keywords], Keywords], /, *args: Any, **keywords: Any) -> Any:
    return _stock_forward(layer, *args, **(keywords | more(keywords) if "pawl_attention" in keywords else keywords))


def _recurrent_forward(
    layer: Any, kind: _Recurrent, index: int, shape: RecurrentShape, /, hidden_states: Tensor, **keywords: Any
) -> Tensor:
    if "pawl_attention" not in keywords:
        return _stock_forward(layer, hidden_states, **keywords)
    return kind.forward(layer, hidden_states, partial(_mix, layer, index, shape, keywords["pawl_recurrence"]))


@torch.compiler.disable  # Shapes and control flow differ for every row.
def _mix(layer: Any, index: int, shape: RecurrentShape, recurrence: Recurrence, inputs: RecurrentInputs) -> Tensor:
    conv, decay_rate, skip = layer.conv1d, -layer.A_log.float().exp(), None if shape.is_delta else layer.D
    return recurrence(RecurrentLayer(index, shape, conv.weight.squeeze(1), conv.bias, decay_rate, skip), inputs)
