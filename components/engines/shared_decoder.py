"""Decoding with one prefill and one copy of the keys and values for each distinct prompt."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.decoding import Joiner
from pawl.components.engines.kv_cache import CacheShape, DecodeAttention, LayerCache
from pawl.components.models.attention import Attention, LayerRule
from pawl.components.models.tree_attention import KeysAndValues, TreeAttention
from pawl.components.packing.microbatches import Packing, pack_sequences
from pawl.components.packing.tree import build_tree

_PREFILL_TOKENS = 2048


class Body(Protocol):
    """A model up to its features. See `LanguageModel`."""

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor: ...

    def shifts(self, token_ids: np.ndarray) -> np.ndarray: ...

    def forward_row(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class _PromptCopy:
    layers: list[KeysAndValues]
    features: Tensor


@dataclass(frozen=True, eq=False)
class _Stash:
    prompt: _PromptCopy  # One for all the episodes of a group.
    layers: list[KeysAndValues]
    age: int


@dataclass(eq=False)
class _CachedPrompt:
    slot: int
    length: int
    features: Tensor  # Of its last token, for the samples that join later.
    copy: ref[_PromptCopy] | None = None


class SharedDecoder:
    def __init__(self, model: Body) -> None:
        self._model = model
        self._shape = CacheShape()
        self._layers: list[LayerCache] = []
        self._cached: dict[tuple[int, ...], _CachedPrompt] = {}
        self._row_prompts: list[_CachedPrompt] = []
        self._ages = np.empty(0, dtype=np.int64)
        self._shifts = np.empty(0, dtype=np.int64)  # Of each row's next position, because of its images.

    def reserve(self, joiners: Sequence[Joiner], max_sequences: int) -> None:
        needed = CacheShape(
            prompts=min(len({joiner.prompt for joiner in joiners}), max_sequences),
            prompt_length=max(len(joiner.prompt) for joiner in joiners),
            sequences=min(len(joiners), max_sequences),
            new_tokens=max(joiner.room for joiner in joiners),
        )
        self._shape = CacheShape(*map(max, self._shape, needed))
        for layer in self._layers:
            layer.grow(self._shape)

    def join(self, joiners: Sequence[Joiner]) -> Tensor:
        in_use, wanted = set(self._row_prompts), dict.fromkeys(joiner.prompt for joiner in joiners)
        self._cached = {ids: cached for ids, cached in self._cached.items() if cached in in_use or ids in wanted}
        for row, joiner in enumerate(joiners, len(self._row_prompts)):
            if joiner.stash:
                self._restore(row, joiner.prompt, joiner.stash)
        new = [np.array(ids) for ids in wanted if ids not in self._cached]
        for chosen in pack_sequences(new, range(len(new)), Packing(_PREFILL_TOKENS)):
            self._prefill([new[index] for index in chosen])
        joined, ages = [self._cached[x.prompt] for x in joiners], [x.stash.age if x.stash else 0 for x in joiners]
        self._row_prompts += joined
        self._ages = np.concatenate([self._ages, ages])
        read = (np.array([*x.prompt, *x.begun[:age]]) for x, age in zip(joiners, ages, strict=True))
        self._shifts = np.concatenate([self._shifts, [self._model.shifts(ids).sum() for ids in read]])
        unread = [joiner.begun[age:] for joiner, age in zip(joiners, ages, strict=True)]
        return self._catch_up(unread, torch.stack([cached.features for cached in joined]))

    def stash(self, row: int) -> _Stash:
        cached, age = self._row_prompts[row], int(self._ages[row])
        if not (copy := cached.copy() if cached.copy else None):
            copy = _PromptCopy([x.read_prompt(cached.slot, cached.length) for x in self._layers], cached.features)
            cached.copy = ref(copy)
        return _Stash(copy, [layer.read_own(row, age) for layer in self._layers], age)

    def advance(self, runs: Sequence[Sequence[int]]) -> Tensor:
        counts = np.array([len(run) for run in runs])
        rows = np.repeat(np.arange(len(runs)), counts)
        firsts, token_ids = (counts.cumsum() - counts)[rows], np.array([id for run in runs for id in run])
        ages, shifts = self._ages[rows] + np.arange(len(rows)) - firsts, self._model.shifts(token_ids)
        slots, lengths = np.array([(cached.slot, cached.length) for cached in self._row_prompts])[rows].T
        attention, indices = DecodeAttention(self._layers, rows, slots, lengths, ages), self._model.indices
        self._ages = self._ages + counts
        before = shifts.cumsum() - shifts
        positions = lengths + ages + self._shifts[rows] + before - before[firsts]
        np.add.at(self._shifts, rows, shifts)
        return self._model.forward_row(indices(token_ids), indices(positions), attention)

    def retract(self, counts: Sequence[int]) -> None:
        self._ages = self._ages - counts  # Their keys stay, unseen, until later ones overwrite them.

    def keep(self, rows: Sequence[int]) -> None:
        self._row_prompts = [self._row_prompts[row] for row in rows]
        self._ages, self._shifts = self._ages[list(rows)], self._shifts[list(rows)]
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        if moves:
            targets, sources = self._model.indices(moves).T
            width = int(self._ages.max())
            for layer in self._layers:
                for tensor in (layer.own_keys, layer.own_values):
                    tensor[targets, :, :width] = tensor[sources, :, :width]

    def _restore(self, row: int, prompt: tuple[int, ...], stash: _Stash) -> None:
        self._layers = self._layers or [LayerCache(self._shape, *pair) for pair in stash.layers]
        for layer, pair in zip(self._layers, stash.layers, strict=True):
            layer.write_own(row, pair)
        if prompt not in self._cached:
            slot, copy = self._free_slots()[0], stash.prompt
            for layer, pair in zip(self._layers, copy.layers, strict=True):
                layer.write_prompt(slot, pair)
            self._cached[prompt] = _CachedPrompt(slot, len(prompt), copy.features, ref(copy))

    def _free_slots(self) -> list[int]:
        taken = {cached.slot for cached in self._cached.values()}
        return [slot for slot in range(self._shape.prompts) if slot not in taken]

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
        free = self._free_slots()[: len(prompts)]
        tree, indices = build_tree(prompts), self._model.indices
        nodes = indices(np.concatenate(tree.paths))
        slots = indices(np.repeat(free, [len(prompt) for prompt in prompts]))
        places = (slots, slice(None), indices(tree.positions)[nodes])
        attend, calls = TreeAttention(tree, shifts=self._model.shifts), itertools.count()

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            layer = next(calls)
            if layer == len(self._layers):
                self._layers.append(LayerCache(self._shape, key, value))
            self._layers[layer].prompt_keys[places] = key.transpose(0, 1)[nodes]
            self._layers[layer].prompt_values[places] = value.transpose(0, 1)[nodes]
            return attend(query, key, value, rule)

        features = self._model.forward_row(indices(tree.token_ids), indices(attend.positions), attend_and_store)
        for prompt, slot, path in zip(prompts, free, tree.paths, strict=True):
            self._cached[tuple(prompt.tolist())] = _CachedPrompt(slot, len(prompt), features[path[-1]].clone())
