"""Embeddings and output layers that gain rows when they are read, for a vocabulary larger than the stored one."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

_IN_A_LAYER, _TABLE = re.compile(r"\.\d+\."), re.compile("embed|head")
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True, eq=False)
class Grown:
    """A stored table, indexed as a slice of a safetensors file is. Each new row is the mean of the stored ones.

    A new token's logit is then the mean logit, so it takes almost no probability from the others.
    """

    stored: Any
    rows: int

    @property
    def shape(self) -> torch.Size:
        return torch.Size([self.rows, *self.stored.shape[1:]])

    @property
    def dtype(self) -> torch.dtype:
        return self.stored.dtype

    def get_shape(self) -> list[int]:
        return list(self.shape)

    def __getitem__(self, index: Any) -> Tensor:
        stored = self.stored[...]
        return torch.cat([stored, self._mean.expand(self.rows - len(stored), *stored.shape[1:])])[index]

    @cached_property
    def _mean(self) -> Tensor:
        """The mean row, which NumPy sums in the same order whatever the number of threads."""
        stored = self.stored[...]
        total = sum(part.double().numpy().sum(0) for part in stored.split(_ROWS_AT_ONCE))
        return torch.from_numpy(np.asarray(total / len(stored))).to(self.dtype)


def grown(tensors: Mapping[str, Any], stored_size: int, size: int) -> dict[str, Any]:
    """Return the tensors, with `size` rows in each that has one for each of the `stored_size` tokens."""

    def is_table(name: str) -> bool:
        return tuple(tensors[name].shape[:1]) == (stored_size,) and bool(
            _TABLE.search(name) or not _IN_A_LAYER.search(name)
        )

    return {name: Grown(x, size) if is_table(name) else x for name, x in tensors.items()}
