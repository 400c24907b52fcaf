"""Gated delta-net and Mamba layers, whose heads the tensor-parallel ranks divide.

They are laid out as Megatron's are, with one linear layer on each side. Megatron's own classes cannot fork their state
into the branches of a tree, and exist only with GPU kernels, so the row's recurrence mixes the tokens.
"""

import copy
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentShape
from pawl.components.models.stock_layers import recurrent_shapes_of
from pawl.components.trainers.megatron.builder import Builder, Outputs
from pawl.components.trainers.megatron.row import Row


class _Projections(NamedTuple):
    """Where the stock layer computes each input of the recurrence. The features of each are in the heads' order."""

    channels: list[list[Outputs]]  # Its three parts, in the order of the convolution.
    gate: list[Outputs]
    time_step: list[Outputs]
    strength: list[Outputs]  # Empty for Mamba, where it is the time step.


def _channel_widths(shape: RecurrentShape) -> tuple[int, int, int]:
    keys, values = shape.key_heads * shape.key_width, shape.heads * shape.value_width
    return (keys, keys, values) if shape.is_delta else (values, keys, keys)


def _from_four_layers(stock: Any, shape: RecurrentShape) -> _Projections:
    channels = [[part] for part in Outputs.of(stock.in_proj_qkv).split(*_channel_widths(shape))]
    return _Projections(channels, *([Outputs.of(x)] for x in (stock.in_proj_z, stock.in_proj_a, stock.in_proj_b)))


def _by_key_head(stock: Any, shape: RecurrentShape) -> _Projections:
    widths = [width // shape.key_heads for width in _channel_widths(shape)]
    by_head = [head.split(*widths, widths[-1]) for head in Outputs.of(stock.in_proj_qkvz).chunks(shape.key_heads)]
    *channels, gate = map(list, zip(*by_head, strict=True))
    halves = Outputs.of(stock.in_proj_ba).chunks(2 * shape.key_heads)
    return _Projections(channels, gate, halves[1::2], halves[::2])


def _from_one_layer(stock: Any, shape: RecurrentShape) -> _Projections:
    widths = _channel_widths(shape)
    gate, *channels, time_step = ([part] for part in Outputs.of(stock.in_proj).split(widths[0], *widths, shape.heads))
    return _Projections(channels, gate, time_step, [])


# By an attribute that only a stock layer of that kind has: Qwen3.5's, Qwen3-Next's and Mamba's.
_PROJECTIONS: dict[str, Callable[[Any, RecurrentShape], _Projections]] = {
    "in_proj_qkv": _from_four_layers,
    "in_proj_qkvz": _by_key_head,
    "in_proj": _from_one_layer,
}


class RecurrentMixer(nn.Module):
    """This rank's heads of a recurrent layer. The stage sets `index`, which counts its recurrent layers."""

    index = 0

    def __init__(self, builder: Builder, stock: Any) -> None:
        super().__init__()
        (whole,), ranks = recurrent_shapes_of(stock), builder.groups.tp.size()
        shape = self.shape = replace(whole, heads=whole.heads // ranks, key_heads=whole.key_heads // ranks)
        channels, *others = next(find(stock, whole) for mark, find in _PROJECTIONS.items() if hasattr(stock, mark))
        self.in_proj = builder.column_linear([x for part in (*channels, *others) for x in builder.own_of_all(part)])
        self._widths = shape.channels, shape.heads * shape.value_width, shape.heads, shape.heads * shape.is_delta

        self.weight = builder.parameter(shape.channels, 1, shape.taps)  # The convolution's, as is the bias.
        self.bias = None if stock.conv1d.bias is None else builder.parameter(shape.channels)
        builder.place_outputs(self, [builder.own(x) for x in Outputs.of(stock.conv1d).split(*_channel_widths(whole))])
        self.step_bias, self.log_rate = builder.own_entries(stock.dt_bias), builder.own_entries(stock.A_log)
        self.skip = None if shape.is_delta else builder.own_entries(stock.D)
        self._step_limits = getattr(stock, "time_step_limit", None)

        self.norm = copy.deepcopy(stock.norm)
        if shape.is_delta:  # All heads share its weight.
            self.norm.weight = builder.parameter(shape.value_width)
            builder.place_copy(self.norm.weight, stock.norm.weight, "own_heads")
        else:
            self.norm.weight = builder.own_entries(stock.norm.weight)
        self.out_proj = builder.row_linear(stock.out_proj)

    def forward(self, hidden: Tensor, row: Row) -> Tensor:
        assert row.recurrence is not None
        channels, gate, time_step, strength = self.in_proj(hidden)[0][:, 0].split(self._widths, 1)
        time_step = softplus(time_step.float() + self.step_bias)
        if self._step_limits:
            time_step = time_step.clamp(*self._step_limits)
        inputs = RecurrentInputs(channels, time_step, strength.float().sigmoid() if self.shape.is_delta else time_step)
        rate = -self.log_rate.float().exp()
        layer = RecurrentLayer(self.index, self.shape, self.weight.squeeze(1), self.bias, rate, self.skip)
        mixed = row.recurrence(layer, inputs).reshape(len(gate), -1, len(self.norm.weight))
        # The norm would otherwise keep four float32 copies of its input for the backward pass.
        normed = checkpoint(self.norm, mixed, gate.view(mixed.shape), use_reentrant=False, preserve_rng_state=False)
        return self.out_proj(normed.to(hidden.dtype).reshape(len(gate), 1, -1))[0]
