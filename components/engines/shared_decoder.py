"""Decoding with one prefill and one copy of the keys and values for each distinct prompt."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.base import Request
from pawl.components.engines.kv_cache import CacheShape, DecodeAttention, LayerCache
from pawl.components.models.attention import Attention, LayerRule
from pawl.components.models.tree_attention import TreeAttention
from pawl.components.packing.microbatches import Packing, pack_sequences
from pawl.components.packing.tree import build_tree

_PREFILL_TOKENS = 2048


class Body(Protocol):
    """A model up to its features. See `LanguageModel`."""

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor: ...

    def forward_row(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class _CachedPrompt:
    slot: int
    length: int
    features: Tensor  # Of its last token, for the samples that join later.


class SharedDecoder:
    def __init__(self, model: Body) -> None:
        self._model = model
        self._shape = CacheShape()
        self._layers: list[LayerCache] = []
        self._cached: dict[tuple[int, ...], _CachedPrompt] = {}
        self._row_prompts: list[_CachedPrompt] = []
        self._ages = np.empty(0, dtype=np.int64)

    def reserve(self, requests: Sequence[Request], max_sequences: int) -> None:
        needed = CacheShape(
            prompts=min(len({request.prompt_ids for request in requests}), max_sequences),
            prompt_length=max(len(request.prompt_ids) for request in requests),
            sequences=min(len(requests), max_sequences),
            new_tokens=max(request.max_new_tokens for request in requests),
        )
        self._shape = CacheShape(*map(max, self._shape, needed))
        for layer in self._layers:
            layer.grow(self._shape)

    def join(self, prompts: Sequence[tuple[int, ...]], begun: Sequence[Sequence[int]]) -> Tensor:
        in_use, wanted = set(self._row_prompts), dict.fromkeys(prompts)
        self._cached = {ids: cached for ids, cached in self._cached.items() if cached in in_use or ids in wanted}
        new = [np.array(ids) for ids in wanted if ids not in self._cached]
        for chosen in pack_sequences(new, range(len(new)), Packing(_PREFILL_TOKENS)):
            self._prefill([new[index] for index in chosen])
        joined = [self._cached[ids] for ids in prompts]
        self._row_prompts += joined
        self._ages = np.concatenate([self._ages, np.zeros(len(joined), dtype=np.int64)])
        return self._catch_up(begun, torch.stack([cached.features for cached in joined]))

    def advance(self, runs: Sequence[Sequence[int]]) -> Tensor:
        counts = np.array([len(run) for run in runs])
        rows = np.repeat(np.arange(len(runs)), counts)
        ages = self._ages[rows] + np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
        slots, lengths = np.array([(cached.slot, cached.length) for cached in self._row_prompts])[rows].T
        attention, indices = DecodeAttention(self._layers, rows, slots, lengths, ages), self._model.indices
        self._ages = self._ages + counts
        return self._model.forward_row(indices([id for run in runs for id in run]), indices(lengths + ages), attention)

    def retract(self, counts: Sequence[int]) -> None:
        self._ages = self._ages - counts  # Their keys stay, unseen, until later ones overwrite them.

    def keep(self, rows: Sequence[int]) -> None:
        self._row_prompts = [self._row_prompts[row] for row in rows]
        self._ages = self._ages[list(rows)]
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        if moves:
            targets, sources = self._model.indices(moves).T
            width = int(self._ages.max())
            for layer in self._layers:
                for tensor in (layer.own_keys, layer.own_values):
                    tensor[targets, :, :width] = tensor[sources, :, :width]

    def _catch_up(self, begun: Sequence[Sequence[int]], features: Tensor) -> Tensor:
        """Read these into the last rows, and bring the rows' `features` up to date."""
        others: list[Sequence[int]] = [()] * (len(self._row_prompts) - len(begun))
        width = max(1, _PREFILL_TOKENS // len(self._row_prompts))
        for start in range(0, max(map(len, begun)), width):
            runs = [ids[start : start + width] for ids in begun]
            counts = np.array([len(run) for run in runs])
            rows, lasts = (self._model.indices(x) for x in (np.flatnonzero(counts), counts.cumsum()[counts > 0] - 1))
            features[rows] = self.advance(others + runs)[lasts]
        return features

    def _prefill(self, prompts: list[np.ndarray]) -> None:
        """Run the prompts as one tree, so that what they begin with in common is computed once too."""
        taken = {cached.slot for cached in self._cached.values()}
        free = [slot for slot in range(self._shape.prompts) if slot not in taken][: len(prompts)]
        tree, indices = build_tree(prompts), self._model.indices
        nodes = indices(np.concatenate(tree.paths))
        slots = indices(np.repeat(free, [len(prompt) for prompt in prompts]))
        positions = indices(tree.positions)
        places = (slots, slice(None), positions[nodes])
        attend, calls = TreeAttention(tree), itertools.count()

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            layer = next(calls)
            if layer == len(self._layers):
                self._layers.append(LayerCache(self._shape, key, value))
            self._layers[layer].prompt_keys[places] = key.transpose(0, 1)[nodes]
            self._layers[layer].prompt_values[places] = value.transpose(0, 1)[nodes]
            return attend(query, key, value, rule)

        features = self._model.forward_row(indices(tree.token_ids), positions, attend_and_store)
        for prompt, slot, path in zip(prompts, free, tree.paths, strict=True):
            self._cached[tuple(prompt.tolist())] = _CachedPrompt(slot, len(prompt), features[path[-1]].clone())
