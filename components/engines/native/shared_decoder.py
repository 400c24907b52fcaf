"""A decoder that prefills each distinct prompt once, and keeps one copy of its keys and values.

The state of any recurrent layers at the end of the prompt is copied to each of its samples.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol
from weakref import ref

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.native import kv_cache
from pawl.components.engines.native.kv_cache import (
    ADVANCING,
    AGE,
    LOCATION_COLUMNS,
    POSITION,
    PROMPT_LENGTH,
    RECENT,
    SLOT,
    TABLE_START,
    Pages,
    offsets_in_runs,
    pages_for,
)
from pawl.components.engines.native.paged_attention import PagedAttention
from pawl.components.engines.native.protocols import Joined, NewSequence
from pawl.components.engines.native.recurrent_layers import RecurrentLayers
from pawl.components.engines.native.routes import RouteRecorder, with_routes
from pawl.components.kernels.attention_hook import Attention, LayerRule
from pawl.components.kernels.recurrence import Recurrence, RecurrentState
from pawl.components.kernels.tree_attention import TreeAttention
from pawl.components.packing.microbatches import Packing, pack_sequences
from pawl.components.packing.tree import build_tree
from pawl.components.records import NO_EXPERT

_PREFILL_TOKENS = 2048

# `Body.forward_row` for sampled tokens, which are never images.
TextPass = Callable[[Tensor, Tensor, Attention, Recurrence | None], Tensor]
Lookahead = Callable[[np.ndarray, LayerRule], np.ndarray]  # `LanguageModel.lookahead`.


class Body(Protocol):
    """A model without its output layer. `LanguageModel` documents these methods."""

    def indices(self, values: np.ndarray | Sequence[int] | Sequence[Sequence[int]]) -> Tensor: ...

    def shifts(self, token_ids: np.ndarray) -> np.ndarray: ...

    def forward_row(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence | None
    ) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class _Prefilled:
    """What a prompt's pass leaves for the samples that join later, besides keys and values."""

    length: int
    features: Tensor  # Of the last token.
    state: RecurrentState | None
    routes: np.ndarray | None


@dataclass(frozen=True, eq=False)
class _PromptCopy:
    layers: list[Pages]
    prefilled: _Prefilled


@dataclass(frozen=True, eq=False)
class _SavedKV:
    prompt: _PromptCopy  # All episodes of a group share this copy.
    layers: list[Pages]
    age: int
    state: RecurrentState | None


@dataclass(eq=False)
class _CachedPrompt:
    pages: np.ndarray
    prefilled: _Prefilled
    copy: ref[_PromptCopy] | None = None


@dataclass(eq=False)
class _Row:
    prompt: _CachedPrompt
    pages: np.ndarray  # The row's private pages, enough for all that it may sample.
    slot: int  # In the state cache, or 0 if there is none.
    age: int  # The number of tokens processed after the prompt.
    shift: int  # The offset that the row's images add to its next position.
    suffix_routes: list[np.ndarray] = field(default_factory=list)  # Of the tokens that it read while joining.


class SharedDecoder:
    can_rewind = True  # What discarded tokens wrote stays in the caches, unread, until later ones overwrite it.

    def __init__(
        self,
        model: Body,
        text_pass: TextPass,
        attention: PagedAttention,
        recurrence: RecurrentLayers | None = None,
        lookahead: Lookahead | None = None,
    ) -> None:
        self._model, self._text_pass, self._attention, self._cache = model, text_pass, attention, attention.cache
        self._recurrence, self._lookahead = recurrence, lookahead
        self._states = recurrence.cache if recurrence else None
        self._cached: dict[tuple[int, ...], _CachedPrompt] = {}
        self._rows: list[_Row] = []
        self._table: tuple[Tensor, np.ndarray] | None = None  # The block table, and each row's start in it.

    def reserve(self, sequences: Sequence[NewSequence], max_sequences: int) -> None:
        lengths = [len(prompt) for prompt in {x.prompt for x in sequences}], [x.max_suffix for x in sequences]
        self._cache.reserve(sum(pages_for(length) for some in lengths for length in sorted(some)[-max_sequences:]))
        if self._states:
            self._states.reserve(min(len(sequences), max_sequences))

    def join(self, sequences: Sequence[NewSequence], recorder: RouteRecorder | None = None) -> Joined:
        in_use, wanted = {row.prompt for row in self._rows}, dict.fromkeys(sequence.prompt for sequence in sequences)
        self._cached = {ids: cached for ids, cached in self._cached.items() if cached in in_use or ids in wanted}
        owners: list[_CachedPrompt | _Row] = [*self._cached.values(), *self._rows]
        free = iter(self._cache.free_pages(owner.pages for owner in owners))
        for sequence in sequences:
            if sequence.saved_kv and sequence.prompt not in self._cached:
                copy, pages = sequence.saved_kv.prompt, _take(free, pages_for(len(sequence.prompt)))
                self._restore(pages, copy.layers)
                self._cached[sequence.prompt] = _CachedPrompt(pages, copy.prefilled, ref(copy))
        new = [np.array(ids) for ids in wanted if ids not in self._cached]
        for chosen in pack_sequences(new, range(len(new)), Packing(_PREFILL_TOKENS)):
            self._prefill([new[index] for index in chosen], free, recorder)
        slots = iter(self._states.free_slots(row.slot for row in self._rows)) if self._states else itertools.repeat(0)
        joined = [self._new_row(x, _take(free, pages_for(x.max_suffix)), next(slots)) for x in sequences]
        self._rows, self._table = self._rows + joined, None
        unread = [sequence.suffix[row.age :] for sequence, row in zip(sequences, joined, strict=True)]
        features = self._process_suffixes(unread, torch.stack([x.prompt.prefilled.features for x in joined]), recorder)
        return Joined(features, [_routes_of(row) for row in joined] if recorder else ())

    def save_kv(self, row: int) -> _SavedKV:
        own, indices = self._rows[row], self._model.indices
        if not (copy := own.prompt.copy() if own.prompt.copy else None):
            copy = _PromptCopy(self._cache.read(indices(own.prompt.pages)), own.prompt.prefilled)
            own.prompt.copy = ref(copy)
        state = self._states.read(own.slot) if self._states else None
        return _SavedKV(copy, self._cache.read(indices(own.pages[: pages_for(own.age)])), own.age, state)

    def locate(self, counts: Sequence[int], passes: int) -> np.ndarray:
        locations = self._locate_in_pages(counts, passes)
        if self._recurrence:
            states, slots = self._recurrence.cache, self._slots()
            states.make_room(slots, np.add(counts, passes - 1))
            locations[:, SLOT] = slots.repeat(counts)
            locations[:, RECENT] += states.recent[slots].repeat(counts)
            self._recurrence.step.prepare(counts)
        return locations

    def forward(self, token_ids: Tensor, locations: Tensor) -> Tensor:
        recurrence = self._recurrence.step.at(locations) if self._recurrence else None
        return self._text_pass(token_ids, locations[:, POSITION], self._attention.at(locations), recurrence)

    def extend(self, counts: Sequence[int]) -> None:
        for row, count in zip(self._rows, counts, strict=True):
            row.age += count
        if self._states:
            self._states.recent[self._slots()] += counts

    def keep(self, rows: Sequence[int]) -> None:
        self._rows, self._table = [self._rows[row] for row in rows], None

    def clear(self) -> None:
        self._cached, self._rows, self._table = {}, [], None
        self._cache.clear()
        if self._states:
            self._states.clear()

    def _slots(self) -> np.ndarray:
        return np.array([row.slot for row in self._rows])

    def _locate_in_pages(self, counts: Sequence[int], passes: int) -> np.ndarray:
        if self._table is None:
            lists = [np.zeros(1, dtype=np.int64), *(np.concatenate([x.prompt.pages, x.pages]) for x in self._rows)]
            self._table = self._model.indices(np.concatenate(lists)), np.cumsum([len(pages) for pages in lists[:-1]])
        table, starts = self._table
        lengths, ages, shifts = np.array([(x.prompt.prefilled.length, x.age, x.shift) for x in self._rows]).T
        locations = np.zeros((len(starts), LOCATION_COLUMNS), dtype=np.int64)
        locations[:, TABLE_START], locations[:, PROMPT_LENGTH] = starts, lengths
        locations[:, AGE], locations[:, POSITION] = ages, lengths + ages + shifts
        locations = locations.repeat(counts, 0)
        locations[:, ADVANCING] += offsets_in_runs(counts)[:, None]
        lengths = locations[:, PROMPT_LENGTH]
        slots = lengths + -lengths % kv_cache.PAGE_TOKENS + locations[:, AGE]
        self._attention.prepare(table, int(slots.max()) + passes)
        return locations

    def _new_row(self, sequence: NewSequence, pages: np.ndarray, slot: int) -> _Row:
        prompt, saved = self._cached[sequence.prompt], sequence.saved_kv
        age, state = (saved.age, saved.state) if saved else (0, prompt.prefilled.state)
        if age:
            self._restore(pages[: pages_for(age)], saved.layers)
        if self._states and state:
            self._states.write(slot, state)
        shift = self._model.shifts(np.array([*sequence.prompt, *sequence.suffix[:age]])).sum()
        return _Row(prompt, pages, slot, age, int(shift))

    def _restore(self, pages: np.ndarray, layers: list[Pages]) -> None:
        targets = self._model.indices(pages)
        for layer, contents in enumerate(layers):
            self._cache.write(layer, targets, contents)

    def _process_suffixes(
        self, suffixes: Sequence[Sequence[int]], features: Tensor, recorder: RouteRecorder | None
    ) -> Tensor:
        """Append the suffixes to the rows that joined last, and return those rows' updated `features`."""
        others: list[Sequence[int]] = [()] * (len(self._rows) - len(suffixes))
        width = max(1, _PREFILL_TOKENS // max(1, sum(map(bool, suffixes))))
        for start in range(0, max(map(len, suffixes)), width):
            runs = [ids[start : start + width] for ids in suffixes]
            counts = np.array([len(run) for run in runs])
            rows, lasts = (self._model.indices(x) for x in (np.flatnonzero(counts), counts.cumsum()[counts > 0] - 1))
            appended, routes = with_routes(recorder, partial(self._append, others + runs))
            features[rows] = appended[lasts]
            if routes is not None:
                of_runs = np.split(routes.cpu().numpy(), counts.cumsum()[:-1])
                for row, own in zip(self._rows[len(others) :], of_runs, strict=True):
                    row.suffix_routes.append(own)
        return features

    def _append(self, runs: Sequence[Sequence[int]]) -> Tensor:
        """Append tokens, which may be image tokens, to each row. Return the features of all of them, concatenated."""
        counts, token_ids = [len(run) for run in runs], np.array([id for run in runs for id in run])
        locations, shifts = self._locate_in_pages(counts, 1), self._model.shifts(token_ids)
        before = shifts.cumsum() - shifts
        locations[:, POSITION] += before - before[np.arange(len(before)) - offsets_in_runs(counts)]
        for row, own in zip(self._rows, np.split(shifts, np.cumsum(counts)[:-1]), strict=True):
            row.age, row.shift = row.age + len(own), row.shift + int(own.sum())
        ids, located = self._model.indices(token_ids), self._model.indices(locations)
        recurrence = self._recurrence.over_runs(self._slots(), np.array(counts)) if self._recurrence else None
        return self._model.forward_row(ids, located[:, POSITION], self._attention.at(located), recurrence)

    def _prefill(self, prompts: list[np.ndarray], free: Iterator[int], recorder: RouteRecorder | None) -> None:
        """Run the prompts as one prefix tree, so that a common prefix is computed once and shares its whole pages."""
        tree, indices, page = build_tree(prompts), self._model.indices, kv_cache.PAGE_TOKENS
        padded = [np.pad(path, (0, -len(path) % page), "edge") for path in tree.paths]
        by_page = np.concatenate(padded).reshape(-1, page)
        _, distinct, which = np.unique(by_page[:, -1], return_index=True, return_inverse=True)
        pages = _take(free, len(distinct))
        nodes, targets = indices(by_page[distinct].ravel()), indices(pages)
        attend, calls = TreeAttention(tree, shifts=self._model.shifts, lookahead=self._lookahead), itertools.count()

        def attend_and_store(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            keys, values = (x.transpose(0, 1).index_select(0, nodes).unflatten(0, (-1, page)) for x in (key, value))
            self._cache.write(next(calls), targets, Pages(keys.permute(0, 2, 3, 1), values.transpose(1, 2)))
            return attend(query, key, value, rule)

        scan = self._recurrence.over_prompts(tree) if self._recurrence else None
        row = indices(tree.token_ids), indices(attend.positions)
        features, routes = with_routes(recorder, partial(self._model.forward_row, *row, attend_and_store, scan))
        on_host = None if routes is None else routes.cpu().numpy()
        of_prompts = np.split(pages[which], np.cumsum([pages_for(len(prompt)) for prompt in prompts])[:-1])
        for index, (prompt, own, path) in enumerate(zip(prompts, of_prompts, tree.paths, strict=True)):
            state, own_routes = scan.state_of(index) if scan else None, None if on_host is None else on_host[path]
            prefilled = _Prefilled(len(prompt), features[int(path[-1])].clone(), state, own_routes)
            self._cached[tuple(prompt.tolist())] = _CachedPrompt(own, prefilled)


def _routes_of(row: _Row) -> np.ndarray:
    """Return the routes of a row that has just joined. The tokens that it restored have none."""
    of_prompt = row.prompt.prefilled.routes
    assert of_prompt is not None
    restored = np.full((row.age - sum(map(len, row.suffix_routes)), *of_prompt.shape[1:]), NO_EXPERT, of_prompt.dtype)
    return np.concatenate([of_prompt, restored, *row.suffix_routes])


def _take(free: Iterator[int], count: int) -> np.ndarray:
    return np.fromiter(free, np.int64, count)
