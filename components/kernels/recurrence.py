"""What a recurrent layer asks of a forward pass, as `Attention` is what an attention layer asks.

Gated delta-net and Mamba-2 layers have one form. A short causal convolution and SiLU make queries, keys and values. For
each token, each head decays its state S [key width, value width], adds the outer product of the key and a written
value to it, and returns `query @ S`. Mamba-2 writes `strength * value`, and calls the three C, B and x. The delta rule
first scales queries and keys to a fixed length, and writes `strength * (value - key @ S)`.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

Part = TypeVar("Part")


@dataclass(frozen=True)
class RecurrentShape:
    """One kind of recurrent layer of a model."""

    rule: Literal["gated_delta", "mamba2"]
    heads: int
    key_heads: int  # Consecutive heads share a query and a key.
    key_width: int
    value_width: int
    taps: int  # The number of tokens that the convolution reads.

    @property
    def is_delta(self) -> bool:
        return self.rule == "gated_delta"

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_width + self.heads * self.value_width

    def split(self, channels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the query, key and value in `channels`, whose last axis becomes [heads, width]."""
        keys, values = (self.key_heads, self.key_width), (self.heads, self.value_width)
        sizes = self._in_layout(keys[0] * keys[1], keys[0] * keys[1], values[0] * values[1])
        query, key, value = self._in_layout(*channels.split(sizes, -1))
        return query.unflatten(-1, keys), key.unflatten(-1, keys), value.unflatten(-1, values)

    def join(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Undo `split`."""
        return torch.cat([x.flatten(-2) for x in self._in_layout(query, key, value)], -1)

    def _in_layout(self, *parts: Part) -> list[Part]:
        return list(parts if self.is_delta else reversed(parts))


@dataclass(frozen=True, eq=False)
class RecurrentLayer:
    """The weights with which one layer mixes tokens."""

    index: int  # Among the model's recurrent layers.
    shape: RecurrentShape
    conv_weight: Tensor  # [channels, taps], with the newest token last.
    conv_bias: Tensor | None
    decay_rate: Tensor  # [heads] in float32, below 0. A token multiplies the state by exp(decay_rate * time_step).
    skip: Tensor | None = None  # [heads]. This multiple of the value is added to the output.


class RecurrentInputs(NamedTuple):
    """A layer's projections of a row of tokens."""

    channels: Tensor  # [tokens, channels], before the convolution.
    time_step: Tensor  # [tokens, heads] in float32.
    strength: Tensor  # [tokens, heads] in float32. For Mamba-2 it equals the time step.


class RecurrentState(NamedTuple):
    """All that one layer remembers of each of some sequences."""

    conv: Tensor  # [rows, taps - 1, channels]: the last tokens' channels before the convolution, oldest first.
    scan: Tensor  # [rows, heads, key width, value width] in float32.

    @classmethod
    def zeros(cls, shape: RecurrentShape, rows: int, dtype: torch.dtype, device: torch.device) -> "RecurrentState":
        conv = torch.zeros(rows, shape.taps - 1, shape.channels, dtype=dtype, device=device)
        return cls(conv, conv.new_zeros(rows, shape.heads, shape.key_width, shape.value_width, dtype=torch.float32))


class Recurrence(Protocol):
    def __call__(self, layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
        """Convolve and scan the row, and return [tokens, heads, value width] in the type of the channels."""
