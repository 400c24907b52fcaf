"""Keys and values in two parts, one copy of each prompt's and each sequence's own, and attention over both."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pawl.components.models.attention import LayerRule


@dataclass(frozen=True)
class CacheShape:
    prompts: int
    prompt_length: int
    sequences: int
    new_tokens: int


class LayerCache:
    """Four tensors of [slot, head, position, dim]. Zeros, since a masked NaN would still spoil a sum."""

    def __init__(self, shape: CacheShape, key: Tensor, value: Tensor) -> None:
        def pair(slots: int, length: int) -> list[Tensor]:
            return [x.new_zeros(slots, len(x), length, x.shape[-1]) for x in (key, value)]

        self.prompt_keys, self.prompt_values = pair(shape.prompts, shape.prompt_length)
        self.own_keys, self.own_values = pair(shape.sequences, shape.new_tokens)


class DecodeAttention:
    """One decoding step. Row i holds the `ages[i]`-th new token after the prompt in `slots[i]`."""

    def __init__(
        self, layers: list[LayerCache], slots: np.ndarray, prompt_lengths: np.ndarray, ages: np.ndarray
    ) -> None:
        self._layers = iter(layers)
        # The rows of one prompt get a lane each, and meet its keys in a single matrix product.
        lanes = np.tril(slots[:, None] == slots, -1).sum(1)
        self._num_slots, self._num_lanes = int(slots.max()) + 1, int(lanes.max()) + 1
        self._prompt_width, self._own_width = int(prompt_lengths.max()), int(ages.max()) + 1
        self._rows, self._slots, self._lanes, self._prompt_lengths, self._ages = (
            torch.as_tensor(x, device=layers[0].own_keys.device)
            for x in (np.arange(len(slots)), slots, lanes, prompt_lengths, ages)
        )
        # Until a sequence finishes, the rows usually fill the lanes in order and need not be moved there.
        cells = slots * self._num_lanes + lanes
        self._in_order = np.array_equal(cells, np.arange(self._num_slots * self._num_lanes))
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        cache, rows = next(self._layers), len(self._rows)
        cache.own_keys[self._rows, :, self._ages] = key.transpose(0, 1)
        cache.own_values[self._rows, :, self._ages] = value.transpose(0, 1)
        query = query.transpose(0, 1).unflatten(1, (len(key), -1)).contiguous()  # [row, key head, query head, dim]

        prompt_part = (slice(self._num_slots), slice(None), slice(self._prompt_width))
        own_part = (slice(rows), slice(None), slice(self._own_width))
        prompt_scores = self._against_prompts(query, cache.prompt_keys[prompt_part].mT)
        scores = torch.cat([prompt_scores, query @ cache.own_keys[own_part].mT], -1).float()
        weights = (rule.capped(scores * rule.scale) + self._bias(rule.window)).softmax(-1).to(value.dtype)
        on_prompt, on_own = weights.split([self._prompt_width, self._own_width], -1)
        mixed = self._against_prompts(on_prompt, cache.prompt_values[prompt_part]) + on_own @ cache.own_values[own_part]
        return mixed.flatten(1, 2)

    def _against_prompts(self, per_row: Tensor, per_slot: Tensor) -> Tensor:
        """[row, key head, query head, n] times each row's [key head, n, m], without copying the latter."""
        _, key_heads, query_heads, width = per_row.shape
        if self._in_order:
            grid = per_row.unflatten(0, (self._num_slots, self._num_lanes)).transpose(1, 2)
        else:
            grid = per_row.new_zeros(self._num_slots, key_heads, self._num_lanes, query_heads, width)
            grid[self._slots, :, self._lanes] = per_row
        product = (grid.flatten(2, 3) @ per_slot).unflatten(2, (self._num_lanes, query_heads))
        return product.transpose(1, 2).flatten(0, 1) if self._in_order else product[self._slots, :, self._lanes]

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            lengths, ages = self._prompt_lengths[:, None], self._ages[:, None]
            in_prompt, in_own = (torch.arange(n, device=ages.device) for n in (self._prompt_width, self._own_width))
            visible = torch.cat([in_prompt < lengths, in_own <= ages], 1)
            if window is not None:
                visible &= torch.cat([lengths + ages - in_prompt, ages - in_own], 1) < window
            self._biases[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._biases[window]
