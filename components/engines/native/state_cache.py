"""The cache of recurrent layers' states, with a slot for each running sequence.

Decoding does not change a slot's state for each token. It lists what the recent tokens wrote beside the state, reads
both, and folds the list into the state when it is full. A pass therefore reads the states but does not write them,
which halves its traffic with memory. It may also be repeated or taken back, as one over keys and values may.
"""

from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pawl.components.config.engine import SpeculationSettings
from pawl.components.core.hardware import to_device
from pawl.components.kernels.recurrence import RecurrentShape, RecurrentState

RECENT_TOKENS = 16  # No fewer than the passes for each host read, since a fold needs the host.
FOLDED_BYTES = {"cpu": 8 << 20, "cuda": 512 << 20}  # The most to copy out at once, unless one slot is larger.


class Slots(NamedTuple):
    """One layer's slots. Each shape begins with [slot], and all but `conv` are in float32."""

    memory: Tensor  # [head, key width + recent, value width]: the state, and then the values that were written.
    keys: Tensor  # [key head, recent, key width]: the keys under which they were written.
    # [1 + recent, head, 1 + recent]. Entry n says how much is left of the state and of each value after n tokens.
    fades: Tensor
    conv: Tensor  # [taps - 1 + recent, channel]: the channels of the tokens before the recent ones, and then of those.

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self)


def most_recent(speculation: SpeculationSettings | None) -> int:
    """Return how many tokens a slot must be able to list: all that a sequence reads before the host sees any."""
    return max(RECENT_TOKENS, 1 + speculation.tokens if speculation else 0)


def _sizes(shape: RecurrentShape, recent: int) -> list[tuple[int, ...]]:
    return [
        (shape.heads, shape.key_width + recent, shape.value_width),
        (shape.key_heads, recent, shape.key_width),
        (1 + recent, shape.heads, 1 + recent),
        (shape.taps - 1 + recent, shape.channels),
    ]


def state_bytes(shapes: Iterable[RecurrentShape], width: int, recent: int = 0) -> int:
    """Return the size of one sequence's states, with room for `recent` tokens. `width` is the bytes of a channel."""
    widths = [*[torch.float32.itemsize] * 3, width]
    return sum(prod(size) * each for shape in shapes for size, each in zip(_sizes(shape, recent), widths, strict=True))


class StateCache:
    """The slots of all layers, allocated when first written. No sequence owns the first, which idle lanes use.

    A sequence's `RecurrentState` has a row for each layer here.
    """

    def __init__(self, shapes: Sequence[RecurrentShape], most_recent: int) -> None:
        (self.shape,), self.layers, self.most_recent = set(shapes), len(shapes), most_recent
        self.slots: list[Slots] = []  # By layer, so that growing never needs room for the whole cache twice.
        self.recent = np.zeros(1, dtype=np.int64)  # How many tokens each slot lists.

    @property
    def device(self) -> torch.device:
        return self.slots[0].memory.device

    def reserve(self, slots: int) -> None:
        if (more := 1 + slots - len(self.recent)) > 0:
            self.recent = np.pad(self.recent, (0, more))
            for layer, old in enumerate(self.slots):
                self.slots[layer] = Slots(*map(torch.cat, zip(old, self._empty(more, old.conv), strict=True)))

    def free_slots(self, taken: Iterable[int]) -> list[int]:
        return sorted(set(range(1, len(self.recent))) - set(taken))

    def write(self, slot: int, state: RecurrentState) -> None:
        self.slots = self.slots or [self._empty(len(self.recent), state.conv) for _ in range(self.layers)]
        for layer, (conv, scan) in enumerate(zip(*state, strict=True)):
            own = self.folded(layer)
            own.conv[slot], own.scan[slot] = conv, scan
        self.recent[slot] = 0

    def read(self, slot: int) -> RecurrentState:
        self.fold([slot])
        return state_in_row(map(self.folded, range(self.layers)), slot)

    def folded(self, layer: int) -> RecurrentState:
        """Return views of one layer's states from before the recent tokens, with a row for each slot."""
        shape, slots = self.shape, self.slots[layer]
        return RecurrentState(slots.conv[:, : shape.taps - 1], slots.memory[:, :, : shape.key_width])

    def make_room(self, slots: np.ndarray, tokens: np.ndarray) -> None:
        """Fold each slot that could not list that many more tokens."""
        assert tokens.max() <= self.most_recent
        self.fold(slots[self.recent[slots] + tokens > self.most_recent])

    def fold(self, slots: Sequence[int] | np.ndarray) -> None:
        """Bring the slots' states up to date, and empty their lists. Those tokens can then not be taken back."""
        if not (behind := [slot for slot in slots if self.recent[slot]]):
            return
        at_once = max(1, FOLDED_BYTES[self.device.type] // self.slots[0].memory[0].nbytes)
        for some, counts in to_device(np.stack([behind, self.recent[behind]]), self.device).split(at_once, 1):
            for layer in self.slots:
                self._fold(layer, some, counts)
        self.recent[behind] = 0

    def clear(self) -> None:
        self.slots, self.recent = [], np.zeros(1, dtype=np.int64)

    def _fold(self, layer: Slots, slots: Tensor, counts: Tensor) -> None:
        shape, reach = self.shape, self.shape.taps - 1
        memory, fades = layer.memory.index_select(0, slots), layer.fades[slots, counts].flatten(0, 1)[..., None]
        keys = layer.keys.index_select(0, slots).repeat_interleave(shape.heads // shape.key_heads, 1).flatten(0, 1)
        state, written = memory.flatten(0, 1).split([shape.key_width, self.most_recent], 1)
        state.mul_(fades[:, :1]).baddbmm_(keys.mT, written * fades[:, 1:])
        layer.memory.index_copy_(0, slots, memory)
        lasts = counts[:, None] + torch.arange(reach, device=counts.device)
        layer.conv[:, :reach].index_copy_(0, slots, layer.conv[slots[:, None], lasts])

    def _empty(self, count: int, channels: Tensor) -> Slots:
        """Return new slots of one layer. They hold zeros, since a NaN spoils a sum even where its weight is 0."""
        sizes, types = _sizes(self.shape, self.most_recent), [*[torch.float32] * 3, channels.dtype]
        slots = Slots(*(channels.new_zeros(count, *size, dtype=t) for size, t in zip(sizes, types, strict=True)))
        slots.fades[:, 0, :, 0] = 1
        return slots


def state_in_row(layers: Iterable[RecurrentState], row: int) -> RecurrentState:
    """Copy one sequence's state out of each layer's, and return it with a row for each layer."""
    return RecurrentState(*(torch.stack([x[row] for x in part]) for part in zip(*layers, strict=True)))
