"""Attention over the paged cache with float32 scores, by a Triton kernel if that agrees with plain torch."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from pawl.components.core.hardware import to_device
from pawl.components.engines.native import kv_cache
from pawl.components.engines.native.kv_cache import AGE, PROMPT_LENGTH, TABLE_START, PagedCache, Pages, pages_for
from pawl.components.kernels.admission import Kernels
from pawl.components.kernels.attention_hook import Attention, AttentionShape, LayerRule

KERNEL = "attention in decoding"


class PagedAttention(Protocol):
    """Attention that writes each token's key and value to the cache, and then attends to all that the token may see."""

    cache: PagedCache

    def prepare(self, table: Tensor, slots: int) -> None:
        """Set the block table of the next passes, none of whose tokens lies beyond the first `slots` of its pages."""

    def at(self, locations: Tensor) -> Attention:
        """Return the attention for one forward pass over tokens at `locations`. It copies nothing to the host."""


class KernelPagedAttention:
    """Paged attention in Triton. It looks up the cache's and the table's addresses, so a CUDA graph outlives both."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self.cache = PagedCache()
        self._addresses = torch.zeros(layers, 4, dtype=torch.int64, device=device)  # Rows are 16-byte aligned.

    def prepare(self, table: Tensor, slots: int) -> None:
        self._table = table  # This reference keeps the table's address valid.
        addresses = [(x.keys.data_ptr(), x.values.data_ptr(), table.data_ptr(), 0) for x in self.cache.layers]
        self._addresses.copy_(to_device(addresses, table.device, torch.int64).view_as(self._addresses))

    def at(self, locations: Tensor) -> Attention:
        from pawl.components.kernels.paged_decoding import store_and_attend

        layers, page_tokens = itertools.count(), kv_cache.PAGE_TOKENS

        def attend(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            return store_and_attend(query, key, value, rule, self._addresses[next(layers)], locations, page_tokens)

        return attend


class PlainPagedAttention:
    """Paged attention in plain torch, for CPUs and for GPUs on which the kernel is not used.

    Both products are weighted sums of rows of the cache, which `embedding_bag` forms without copying a page. Its sums
    have the type of the rows, so the keys are kept in float32.
    """

    def __init__(self) -> None:
        self.cache = PagedCache(torch.float32)

    def prepare(self, table: Tensor, slots: int) -> None:
        self._table, self._slots = table, slots

    def at(self, locations: Tensor) -> Attention:
        return _Pass(self.cache.layers, self._table, self._slots, locations)


class Bags(NamedTuple):
    """Lists of row indices, concatenated, in the form that `embedding_bag` takes."""

    rows: Tensor
    starts: Tensor

    @classmethod
    def of(cls, rows: Tensor) -> "Bags":
        """Make one bag from each run along the last dimension."""
        return cls(rows.flatten(), torch.arange(0, rows.numel(), rows.shape[-1], dtype=rows.dtype, device=rows.device))

    def sums(self, matrix: Tensor, weights: Tensor) -> Tensor:
        return torch.embedding_bag(matrix, self.rows, self.starts, per_sample_weights=weights.flatten())[0]


class _Indices(NamedTuple):
    """The indices at which a pass reads and writes the cache, shared by all layers of one shape."""

    keys: Bags  # For each token, head and page: the page's row for each dimension.
    values: Bags  # For each token and head: the row of each slot.
    new_key_cells: Tensor
    new_value_rows: Tensor


class _Pass:
    def __init__(self, layers: Sequence[Pages], table: Tensor, slots: int, locations: Tensor) -> None:
        page_tokens, self._layers, self._slots = kv_cache.PAGE_TOKENS, iter(layers), slots
        start, self._prompt_length, age = (locations[:, column, None] for column in (TABLE_START, PROMPT_LENGTH, AGE))
        self._gap = -self._prompt_length % page_tokens
        self._slot = self._prompt_length + self._gap + age
        last, numbers = self._slot // page_tokens, torch.arange(pages_for(slots), device=locations.device)
        self._pages = table[start + numbers.minimum(last)]  # A shorter row repeats its last page, which is then masked.
        self._indices: dict[tuple[int, ...], _Indices] = {}
        self._biases: dict[tuple[int | None, int | None], Tensor] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        (keys, values), (heads, tokens, width) = next(self._layers), query.shape
        indices, values = self._indices_for(heads, keys), values.view(-1, values.shape[-1])
        keys.view(-1).scatter_(0, indices.new_key_cells, key.transpose(0, 1).float().flatten())
        values.index_copy_(0, indices.new_value_rows, value.transpose(0, 1).flatten(0, 1))

        for_each_page = query.transpose(0, 1).float()[:, :, None].expand(-1, -1, self._pages.shape[1], width)
        scores = indices.keys.sums(keys.view(-1, keys.shape[-1]), for_each_page).view(tokens, heads, -1)
        scores, bias = scores[..., : self._slots], self._bias(rule)
        if rule.softcap is None:
            scores = bias.add(scores, alpha=rule.scale)
        else:
            scores = rule.capped(scores * rule.scale).add_(bias)
        if rule.sinks is not None:
            scores = torch.cat([scores, rule.sinks.float().expand(tokens, heads)[..., None]], -1)
        weights = scores.softmax(-1)[..., : self._slots].to(values.dtype)
        return indices.values.sums(values, weights).view(tokens, heads, -1)

    def _indices_for(self, heads: int, keys: Tensor) -> _Indices:
        if (shape := (heads, *keys.shape)) not in self._indices:
            _, key_heads, width, page_tokens = keys.shape
            largest = max(keys.numel(), self._pages.numel() * heads * max(width, page_tokens))
            dtype = torch.int32 if largest < 1 << 31 else torch.int64
            count, offset = partial(torch.arange, device=keys.device, dtype=dtype), self._slot % page_tokens
            key_head = count(heads) // (heads // key_heads)
            tiles = (self._pages.to(dtype)[:, None] * key_heads + key_head[:, None])[..., None]
            newest = self._pages[:, -1:] * key_heads + count(key_heads)
            self._indices[shape] = _Indices(
                Bags.of(tiles * width + count(width)),
                Bags.of((tiles * page_tokens + count(page_tokens)).flatten(2)[..., : self._slots]),
                ((newest[..., None] * width + count(width)) * page_tokens + offset[..., None]).flatten(),
                (newest * page_tokens + offset).flatten(),
            )
        return self._indices[shape]

    def _bias(self, rule: LayerRule) -> Tensor:
        if (reach := (rule.window, rule.chunk)) not in self._biases:
            slots = torch.arange(self._slots, device=self._slot.device)
            in_prompt = slots < self._prompt_length
            visible = in_prompt | ((slots >= self._prompt_length + self._gap) & (slots <= self._slot))
            if any(reach):
                visible &= slots - self._gap * ~in_prompt >= rule.earliest(self._slot - self._gap)
            self._biases[reach] = torch.where(visible, 0.0, -torch.inf)[:, None]
        return self._biases[reach]


def choose_attention(kernels: Kernels, shapes: Sequence[AttentionShape], device: torch.device) -> PagedAttention:
    """Return the Triton kernel if it passes its check on a GPU, or else plain torch. `shapes` has one per layer."""
    if has_kernels(device) and all(
        kernels.admit(KERNEL, partial(compare_with_plain, shape, device, kernels.dtype))
        for shape in dict.fromkeys(shapes)
    ):
        return KernelPagedAttention(len(shapes), device)
    return PlainPagedAttention()


def has_kernels(device: torch.device) -> bool:
    return device.type == "cuda"


@torch.no_grad()
def compare_with_plain(
    shape: AttentionShape, device: torch.device, dtype: torch.dtype
) -> tuple[list[Tensor], list[Tensor]]:
    """Return the kernel's output and cache, and plain torch's. A large offset in the keys exposes rounded scores."""
    page, random = kv_cache.PAGE_TOKENS, torch.Generator().manual_seed(0)
    window, chunk = (x and min(x, page + 5) for x in (shape.rule.window, shape.rule.chunk))
    rule = replace(shape.rule, window=window, chunk=chunk)
    # The first two rows share a prompt, and the second has two new tokens. The last is longer than the kernel's splits.
    table = to_device([0, 5, 2, 7, 5, 2, 1, 6, 3, 4, *range(26, 7, -1)], device, torch.int64)
    locations = [(1, page + 9, 0), (4, page + 9, page - 1), (4, page + 9, page), (8, 1, 2), (10, 17 * page, page + 3)]

    def normal(*size: int, mean: float = 0) -> Tensor:
        return (torch.randn(size, generator=random) + mean).to(device, dtype)

    keys = normal(27, shape.key_heads, shape.key_width, page, mean=0 if rule.softcap else 30)
    stored = Pages(keys, normal(27, shape.key_heads, page, shape.value_width))
    spread = max(2, (rule.softcap or 0) / 2)  # The scores' spread, so that some of them reach the soft cap.
    query = normal(len(locations), shape.heads, shape.key_width) * (spread / rule.scale / shape.key_width**0.5)
    key = normal(len(locations), shape.key_heads, shape.key_width, mean=0 if rule.softcap else 30)
    value = normal(len(locations), shape.key_heads, shape.value_width)
    if shape.has_sinks:  # A sink matters only near the scores, so these get no offset.
        stored, key = Pages(normal(*keys.shape), stored.values), normal(*key.shape)
        rule = replace(rule, sinks=normal(shape.heads, mean=2 * spread))
    query, key, value = (x.transpose(0, 1) for x in (query, key, value))

    def run(attention: PagedAttention) -> list[Tensor]:
        attention.cache.reserve(len(keys) - 1)
        attention.cache.write(0, torch.arange(len(keys), device=device), stored)
        attention.prepare(table, 19 * page)
        attend = attention.at(to_device(np.pad(locations, ((0, 0), (0, 1))), device, torch.int64))
        output = attend(query, key, value, rule)
        return [*output, *(new.float() - old for new, old in zip(attention.cache.layers[0], stored, strict=True))]

    return run(KernelPagedAttention(1, device)), run(PlainPagedAttention())
