"""Recurrent layers over the state cache in float32, by Triton kernels if those agree with plain torch."""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pawl.components.core.hardware import to_device
from pawl.components.engines.native import paged_attention
from pawl.components.engines.native.kv_cache import LOCATION_COLUMNS, RECENT, SLOT, offsets_in_runs
from pawl.components.engines.native.paged_attention import Bags
from pawl.components.engines.native.state_cache import Slots, StateCache
from pawl.components.kernels.admission import Kernels
from pawl.components.kernels.recurrence import (
    Recurrence,
    RecurrentInputs,
    RecurrentLayer,
    RecurrentShape,
    RecurrentState,
)
from pawl.components.kernels.scan import convolve, scaled

KERNEL = "recurrent layers in decoding"
_LEAST_FADE = 1e-13  # Smaller factors change no sum, and lead to subnormal numbers, which slow a CPU down.


class RecurrentStep(Protocol):
    """Recurrent layers that list each token in its sequence's slot, and read the slot as it then stands."""

    cache: StateCache

    def prepare(self, counts: Sequence[int]) -> None:
        """Declare how many consecutive tokens of each sequence the next passes read."""

    def at(self, locations: Tensor) -> Recurrence:
        """Return the recurrence for one forward pass over tokens at `locations`. It copies nothing to the host."""


class KernelRecurrentStep:
    """The step in Triton. It looks up the cache's addresses, so a CUDA graph outlives the cache."""

    def __init__(self, cache: StateCache, device: torch.device) -> None:
        self.cache = cache
        self._addresses = torch.zeros(cache.layers, len(Slots._fields), dtype=torch.int64, device=device)

    def prepare(self, counts: Sequence[int]) -> None:
        addresses = [[part.data_ptr() for part in layer] for layer in self.cache.slots]
        self._addresses.copy_(to_device(addresses, self._addresses.device, torch.int64))

    def at(self, locations: Tensor) -> Recurrence:
        from pawl.components.kernels.recurrent_decoding import list_and_read

        def step(layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
            addresses = self._addresses[layer.index]
            return list_and_read(layer, inputs, addresses, locations[:, RECENT : SLOT + 1], self.cache.most_recent)

        return step


class PlainRecurrentStep:
    """The step in plain torch, for CPUs and for GPUs on which the kernels are not used."""

    def __init__(self, cache: StateCache) -> None:
        self.cache = cache

    def prepare(self, counts: Sequence[int]) -> None:
        offsets, device = offsets_in_runs(counts), self.cache.device
        # A drafted token needs what the token before it wrote, so each round reads one token of each sequence.
        rounds = range(max(counts)) if max(counts) > 1 else ()
        self._rounds = [to_device(np.flatnonzero(offsets == offset), device) for offset in rounds]

    def at(self, locations: Tensor) -> Recurrence:
        if not self._rounds:
            return _Round(self.cache, locations)
        rounds = [(lanes, _Round(self.cache, locations[lanes])) for lanes in self._rounds]

        def in_rounds(layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
            output = inputs.channels.new_empty(len(locations), layer.shape.heads, layer.shape.value_width)
            for lanes, step in rounds:
                output[lanes] = step(layer, RecurrentInputs(*(x[lanes] for x in inputs)))
            return output

        return in_rounds


class _Round:
    """A step for tokens of different sequences.

    What a query or a key reads is a weighted sum of the rows of its head's memory, which `embedding_bag` forms without
    copying the state.
    """

    def __init__(self, cache: StateCache, locations: Tensor) -> None:
        shape, most, count = cache.shape, cache.most_recent, partial(torch.arange, device=locations.device)
        slot, recent, height = locations[:, SLOT, None], locations[:, RECENT, None], shape.key_width + most
        self._slots, self._slot = cache.slots, slot.flatten()
        self._window = slot * (shape.taps - 1 + most) + recent + count(shape.taps)
        self._key_rows = ((slot * shape.key_heads + count(shape.key_heads)) * most + recent).flatten()
        self._fades_before = (slot * (1 + most) + recent).flatten()
        self._fades_after, self._own_fade = self._fades_before + 1, (count(1 + most) == 1 + recent)[:, None]
        first_rows = (slot * shape.heads + count(shape.heads)) * height
        self._value_rows = (first_rows + shape.key_width + recent).flatten()
        rows = first_rows.int()[:, :, None, None] + count(height, dtype=torch.int32)
        self._bags = Bags.of(rows.expand(-1, -1, 1 + shape.is_delta, -1))

    def __call__(self, layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
        shape, (memory, keys, all_fades, conv) = layer.shape, self._slots[layer.index]
        memory, all_fades, conv = memory.flatten(0, 2), all_fades.flatten(0, 1), conv.flatten(0, 1)
        conv.index_copy_(0, self._window[:, -1], inputs.channels)
        window = conv.index_select(0, self._window.flatten()).unflatten(0, self._window.shape)
        query, key, value = shape.split(convolve(window, layer.conv_weight, layer.conv_bias)[:, 0].float())
        query, key = scaled(shape, query, key)
        keys.flatten(0, 2).index_copy_(0, self._key_rows, key.flatten(0, 1))

        decay = (layer.decay_rate * inputs.time_step).exp_()[..., None]
        fades = torch.threshold_(all_fades.index_select(0, self._fades_before).mul_(decay), _LEAST_FADE, 0)
        all_fades.index_copy_(0, self._fades_after, fades + self._own_fade)
        fades = fades.unflatten(1, (shape.key_heads, -1, 1))
        readers = torch.stack([query, key], 2) if shape.is_delta else query[:, :, None]
        overlaps = readers @ keys.index_select(0, self._slot).mT
        weights = torch.cat([readers[:, :, None] * fades[..., :1], overlaps[:, :, None] * fades[..., 1:]], -1)
        read = self._bags.sums(memory, weights).view(len(query), shape.heads, -1, shape.value_width)

        written = (value - read[:, :, 1] if shape.is_delta else value) * inputs.strength[..., None]
        memory.index_copy_(0, self._value_rows, written.flatten(0, 1))
        own = (query * key).sum(-1, keepdim=True).repeat_interleave(shape.heads // shape.key_heads, 1)
        output = read[:, :, 0].addcmul(own, written)
        return (output if layer.skip is None else output.addcmul_(value, layer.skip[:, None])).to(conv.dtype)


def choose_step(kernels: Kernels, cache: StateCache, device: torch.device) -> RecurrentStep:
    """Return the Triton kernels if they pass their check on a GPU, or else plain torch."""
    compare = partial(compare_with_plain, cache.shape, cache.most_recent, device, kernels.dtype)
    is_tuned = paged_attention.has_kernels(device) and kernels.admit(KERNEL, compare)
    return KernelRecurrentStep(cache, device) if is_tuned else PlainRecurrentStep(cache)


@torch.no_grad()
def compare_with_plain(
    shape: RecurrentShape, most_recent: int, device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the kernels' outputs and final states, and plain torch's, after two passes with drafts in each."""
    slots, passes = np.array([3, 1]), ([2, 1], [1, most_recent - 1])

    def run(step: RecurrentStep) -> list[Tensor]:
        cache, random, outputs = step.cache, torch.Generator().manual_seed(0), list[Tensor]()

        def normal(*size: int, dtype: torch.dtype = dtype) -> Tensor:
            return torch.randn(size, generator=random).to(device, dtype)

        bias, skip = (None, None) if shape.is_delta else (normal(shape.channels), normal(shape.heads))
        decay_rate = -normal(shape.heads, dtype=torch.float32).exp() / 4
        layer = RecurrentLayer(1, shape, normal(shape.channels, shape.taps), bias, decay_rate, skip)
        cache.reserve(int(slots.max()))
        for slot in slots.tolist():
            scan = normal(2, shape.heads, shape.key_width, shape.value_width, dtype=torch.float32)
            cache.write(slot, RecurrentState(normal(2, shape.taps - 1, shape.channels), scan))
        for counts in passes:
            locations = np.zeros((sum(counts), LOCATION_COLUMNS), dtype=np.int64)
            locations[:, SLOT] = slots.repeat(counts)
            locations[:, RECENT] = cache.recent[slots].repeat(counts) + offsets_in_runs(counts)
            gates = normal(2, len(locations), shape.heads, dtype=torch.float32).sigmoid()
            step.prepare(counts)
            inputs = RecurrentInputs(normal(len(locations), shape.channels), *gates)
            outputs += step.at(to_device(locations, device))(layer, inputs)
            cache.recent[slots] += counts
        return [*outputs, *(part[layer.index] for slot in slots.tolist() for part in cache.read(slot))]

    tuned, plain = (StateCache([shape] * 2, most_recent) for _ in range(2))
    return run(KernelRecurrentStep(tuned, device)), run(PlainRecurrentStep(plain))
