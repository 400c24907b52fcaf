"""The paged KV cache.

A sequence's part of the block table lists its prompt's pages and then its own. Its own tokens begin on a new page, so
all samples of a prompt share even the last of the prompt's pages, and nothing is copied when a sample joins.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

PAGE_TOKENS = 64

# A token's location is a row with these columns. Its age is the number of tokens between the prompt and itself.
# The last two are for recurrent layers: the number of tokens that its slot lists before it, and that slot.
# A location of zeros is idle: it reads and writes only the first page and the first slot, which no sequence owns.
TABLE_START, PROMPT_LENGTH, AGE, POSITION, RECENT, SLOT = range(LOCATION_COLUMNS := 6)
ADVANCING = slice(AGE, RECENT + 1)  # The columns that grow by one with each token.


class Pages(NamedTuple):
    """One layer's keys and values, each laid out as the right-hand side of its matrix product."""

    keys: Tensor  # [page, head, dim, token]
    values: Tensor  # [page, head, token, dim]


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def offsets_in_runs(counts: Sequence[int]) -> np.ndarray:
    """For each token of concatenated runs whose lengths are `counts`, return its index within its run."""
    return np.arange(sum(counts)) - (np.cumsum(counts) - counts).repeat(counts)


class PagedCache:
    """The pages of all layers, allocated when first written. They start as zeros, since a masked NaN spoils a sum."""

    def __init__(self, key_dtype: torch.dtype | None = None) -> None:
        self.layers: list[Pages] = []
        self._key_dtype, self._capacity = key_dtype, 1  # Without `key_dtype`, keys have the dtype of the values.

    def reserve(self, pages: int) -> None:
        if (more := 1 + pages - self._capacity) > 0:
            self._capacity += more
            for layer, old in enumerate(self.layers):
                self.layers[layer] = Pages(*(torch.cat([x, x.new_zeros(more, *x.shape[1:])]) for x in old))

    def free_pages(self, taken: Iterable[np.ndarray]) -> np.ndarray:
        is_free = np.ones(self._capacity, dtype=bool)
        is_free[np.concatenate([[0], *taken])] = False
        return np.flatnonzero(is_free)

    def read(self, pages: Tensor) -> list[Pages]:
        return [Pages(*(x.index_select(0, pages) for x in layer)) for layer in self.layers]

    def write(self, layer: int, pages: Tensor, contents: Pages) -> None:
        if layer == len(self.layers):
            types = self._key_dtype or contents.values.dtype, contents.values.dtype
            pools = (x.new_zeros(self._capacity, *x.shape[1:], dtype=t) for x, t in zip(contents, types, strict=True))
            self.layers.append(Pages(*pools))
        for pool, content in zip(self.layers[layer], contents, strict=True):
            pool.index_copy_(0, pages, content.to(pool.dtype))

    def clear(self) -> None:
        self.layers, self._capacity = [], 1
