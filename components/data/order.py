"""Which row each draw takes: a pure function of the draw's number."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from pawl.components.seeds import derive_seed

_WEIGHTED_ROUND = 100_000  # Draws in which each dataset gets exactly its share.


class Order:
    """Datasets take turns evenly, so each step has their shares. Each goes through all its rows before it repeats."""

    def __init__(self, sizes: Sequence[int], weights: Sequence[float] | None = None) -> None:
        self._sizes, self._weights = sizes, weights
        self._quotas = (
            sizes if weights is None else [max(1, round(_WEIGHTED_ROUND * x / sum(weights))) for x in weights]
        )
        self.shares = [quota / sum(self._quotas) for quota in self._quotas]
        self._starts = np.cumsum([0, *self._quotas])
        self._turns: Sequence[int] | np.ndarray = range(sum(self._quotas))
        if len(sizes) > 1:
            self._turns = np.argsort(np.concatenate([(np.arange(n) + 0.5) / n for n in self._quotas]), kind="stable")
        self._shuffled = lru_cache(maxsize=2 * len(sizes))(_permutation)

    def __reduce__(self) -> tuple[object, ...]:
        return Order, (self._sizes, self._weights)  # A cache cannot be pickled.

    def locate(self, draw: int, shuffle_seed: int | None) -> tuple[int, int]:
        """The dataset, and the place among its rows. With a seed, each pass over a dataset has a new order."""
        rounds, slot = divmod(draw, len(self._turns))
        turn = int(self._turns[slot])
        part = int(self._starts.searchsorted(turn, "right")) - 1
        epoch, place = divmod(rounds * self._quotas[part] + turn - int(self._starts[part]), self._sizes[part])
        if shuffle_seed is None:
            return part, place
        return part, int(self._shuffled(shuffle_seed + (part << 64), epoch, self._sizes[part])[place])


def _permutation(seed: int, epoch: int, size: int) -> np.ndarray:
    return np.random.default_rng(derive_seed(seed, "order", epoch)).permutation(size)
