"""Keys and values in two parts, one copy of each prompt's and each sequence's own, and attention over both."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.models.attention import LayerRule
from pawl.components.models.tree_attention import KeysAndValues


class CacheShape(NamedTuple):
    prompts: int = 0
    prompt_length: int = 0
    sequences: int = 0
    new_tokens: int = 0


class LayerCache:
    """Four tensors of [slot, head, position, dim]. Zeros, since a masked NaN would still spoil a sum."""

    def __init__(self, shape: CacheShape, key: Tensor, value: Tensor) -> None:
        def pair(slots: int, length: int) -> list[Tensor]:
            return [x.new_zeros(slots, len(x), length, x.shape[-1]) for x in (key, value)]

        self.prompt_keys, self.prompt_values = pair(shape.prompts, shape.prompt_length)
        self.own_keys, self.own_values = pair(shape.sequences, shape.new_tokens)

    def grow(self, shape: CacheShape) -> None:
        def grown(x: Tensor, slots: int, length: int) -> Tensor:
            padding = (0, 0, 0, length - x.shape[2], 0, 0, 0, slots - len(x))
            return pad(x, padding) if any(padding) else x

        prompts, own = (self.prompt_keys, self.prompt_values), (self.own_keys, self.own_values)
        self.prompt_keys, self.prompt_values = (grown(x, shape.prompts, shape.prompt_length) for x in prompts)
        self.own_keys, self.own_values = (grown(x, shape.sequences, shape.new_tokens) for x in own)

    def read_prompt(self, slot: int, length: int) -> KeysAndValues:
        return self.prompt_keys[slot, :, :length].clone(), self.prompt_values[slot, :, :length].clone()

    def read_own(self, row: int, length: int) -> KeysAndValues:
        return self.own_keys[row, :, :length].clone(), self.own_values[row, :, :length].clone()

    def write_prompt(self, slot: int, pair: KeysAndValues) -> None:
        self.prompt_keys[slot, :, : pair[0].shape[1]], self.prompt_values[slot, :, : pair[0].shape[1]] = pair

    def write_own(self, row: int, pair: KeysAndValues) -> None:
        self.own_keys[row, :, : pair[0].shape[1]], self.own_values[row, :, : pair[0].shape[1]] = pair


class _Readers:
    """The tokens that read one slot of a cache get a lane each, and meet it in a single matrix product."""

    def __init__(self, slots: np.ndarray, device: torch.device) -> None:
        self._slots, self._lanes = slots, np.tril(slots[:, None] == slots, -1).sum(1)
        self.num_slots, self._num_lanes = int(slots.max()) + 1, int(self._lanes.max()) + 1
        self._is_one_each = np.array_equal(slots, np.arange(self.num_slots))
        self._device = device
        self._routes: dict[int, tuple[Tensor, Tensor]] = {}  # By the number of key heads. Layers share them.

    def multiply(self, per_token: Tensor, per_slot: Tensor) -> Tensor:
        """[token, key head, query head, n] times each token's [key head, n, m], without copying the latter."""
        if self._is_one_each:
            return per_token @ per_slot
        tokens, key_heads, query_heads, width = per_token.shape
        to_lanes, to_tokens = self._route(key_heads)
        grid = per_token.flatten(0, 1).index_select(0, to_lanes).view(self.num_slots, key_heads, -1, width)
        product = (grid @ per_slot).view(len(to_lanes), -1)
        return product.index_select(0, to_tokens).view(tokens, key_heads, query_heads, -1)

    def _route(self, key_heads: int) -> tuple[Tensor, Tensor]:
        """For moving whole rows each way. An empty lane gets the first token's, and its result is never read."""
        if key_heads not in self._routes:
            heads = self._slots[:, None] * key_heads + np.arange(key_heads)
            cells = (heads * self._num_lanes + self._lanes[:, None]).ravel()
            sources = np.zeros(self.num_slots * key_heads * self._num_lanes, dtype=np.int64)
            sources[cells] = np.arange(len(cells))
            to_lanes, to_tokens = (torch.as_tensor(x, device=self._device) for x in (sources, cells))
            self._routes[key_heads] = to_lanes, to_tokens
        return self._routes[key_heads]


class DecodeAttention:
    """One decoding step. Token i is the `ages[i]`-th new one of row `rows[i]`, whose prompt is in `slots[i]`."""

    def __init__(
        self, layers: list[LayerCache], rows: np.ndarray, slots: np.ndarray, lengths: np.ndarray, ages: np.ndarray
    ) -> None:
        """`lengths` are those of the tokens' prompts."""
        self._layers, device = iter(layers), layers[0].own_keys.device
        self._of_prompts, self._of_rows = _Readers(slots, device), _Readers(rows, device)
        self._prompt_width, self._own_width = int(lengths.max()), int(ages.max()) + 1
        self._rows, self._prompt_lengths, self._ages = (
            torch.as_tensor(x, device=device) for x in (rows, lengths, ages)
        )
        self._biases: dict[int | None, Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        cache, of_prompts, of_rows = next(self._layers), self._of_prompts, self._of_rows
        cache.own_keys[self._rows, :, self._ages] = key.transpose(0, 1)
        cache.own_values[self._rows, :, self._ages] = value.transpose(0, 1)
        query = query.transpose(0, 1).unflatten(1, (len(key), -1)).contiguous()  # [token, key head, query head, dim]

        prompt_part = (slice(of_prompts.num_slots), slice(None), slice(self._prompt_width))
        own_part = (slice(of_rows.num_slots), slice(None), slice(self._own_width))
        prompt_scores = of_prompts.multiply(query, cache.prompt_keys[prompt_part].mT)
        scores = torch.cat([prompt_scores, of_rows.multiply(query, cache.own_keys[own_part].mT)], -1).float()
        weights = rule.capped(scores.mul_(rule.scale)).add_(self._bias(rule.window)).softmax(-1).to(value.dtype)
        on_prompt, on_own = weights.split([self._prompt_width, self._own_width], -1)
        from_prompt = of_prompts.multiply(on_prompt, cache.prompt_values[prompt_part])
        return of_rows.multiply(on_own, cache.own_values[own_part]).add_(from_prompt).flatten(1, 2)

    def _bias(self, window: int | None) -> Tensor:
        if window not in self._biases:
            lengths, ages = self._prompt_lengths[:, None], self._ages[:, None]
            in_prompt, in_own = (torch.arange(n, device=ages.device) for n in (self._prompt_width, self._own_width))
            visible = torch.cat([in_prompt < lengths, in_own <= ages], 1)
            if window is not None:
                visible &= torch.cat([lengths + ages - in_prompt, ages - in_own], 1) < window
            self._biases[window] = torch.where(visible, 0.0, -torch.inf)[:, None, None]
        return self._biases[window]
