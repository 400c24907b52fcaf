"""What would change if a run's samples had had another reward."""

import heapq
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from pawl.components.records import Row

_PREFIXES = {"old": "old_", "new": ""}
_PAIRS = ("same_order", "reversed", "newly_tied", "newly_ordered")
_EXAMPLES = 3


class RewardComparison:
    """A running comparison of `old_reward` with `reward`. A failed or declined grading counts in no mean or ranking."""

    def __init__(self) -> None:
        self._counts = Counter[str]()
        self._sums: dict[str, dict[str, list[float]]] = {side: defaultdict(lambda: [0.0, 0]) for side in _PREFIXES}
        self._largest: list[Row] = []
        self._first_error: str | None = None

    def add(self, group: Sequence[Row]) -> None:
        """Count the samples of one prompt's group."""
        old, new = (np.array([self._read(line, side) for line in group]) for side in _PREFIXES)
        is_changed = (old != new) & ~(np.isnan(old) & np.isnan(new))
        had_signal, has_signal = (len(set(x[~np.isnan(x)])) > 1 for x in (old, new))
        self._counts.update(samples=len(group), groups=1, changed=int(is_changed.sum()), **_pair_counts(old, new))
        self._counts.update(old_signal=int(had_signal), new_signal=int(has_signal))
        self._counts.update(gained=int(has_signal > had_signal), lost=int(has_signal < had_signal))
        moved = [line for line, gap in zip(group, abs(new - old), strict=True) if gap > 0]
        self._largest = heapq.nlargest(_EXAMPLES, self._largest + moved, lambda x: abs(x["reward"] - x["old_reward"]))
        self._first_error = self._first_error or next((line["error"] for line in group if line["error"]), None)

    def summary(self) -> dict[str, Any]:
        """Return the comparison. `rank_agreement` is Kendall's tau-b over all the pairs of samples within a group."""
        counts = self._counts
        same, opposite, tied, ordered = (counts[name] for name in _PAIRS)
        scale = math.sqrt((same + opposite + tied) * (same + opposite + ordered))
        return {
            **{name: counts[name] for name in ("samples", "groups", "changed")},
            **{side: self._side(side) for side in _PREFIXES},
            "rank_agreement": (same - opposite) / scale if scale else None,
            "pairs": {name: counts[name] for name in _PAIRS},
            "groups_gaining_signal": counts["gained"],
            "groups_losing_signal": counts["lost"],
            "first_error": self._first_error,
            "largest_changes": self._largest,
        }

    def _side(self, side: str) -> dict[str, Any]:
        means = {name: total / count for name, (total, count) in self._sums[side].items()}
        counts = {name: self._counts[f"{side}_{name}"] for name in ("failed", "declined")}
        signal = self._counts[f"{side}_signal"]
        return {"reward": means.pop("", None), "components": means, **counts, "groups_with_signal": signal}

    def _read(self, line: Row, side: str) -> float:
        """Count one side's grade, and return its reward, or NaN if it has none."""
        reward, components, logged, error = (
            line[_PREFIXES[side] + x] for x in ("reward", "components", "logged", "error")
        )
        if error or reward is None:
            self._counts[f"{side}_failed" if error else f"{side}_declined"] += 1
            return math.nan
        for name, value in (components | logged | {"": reward}).items():
            if not isinstance(value, str):
                self._sums[side][name][0] += value
                self._sums[side][name][1] += 1
        return float(reward)


def _pair_counts(old: np.ndarray, new: np.ndarray) -> dict[str, int]:
    """Count how the two rewards order each pair of samples that both have graded, unless both tie it."""
    is_graded = ~np.isnan(old) & ~np.isnan(new)
    first, second = np.triu_indices(int(is_graded.sum()), 1)
    before, after = (np.sign(x[is_graded][first] - x[is_graded][second]) for x in (old, new))
    kinds = before * after > 0, before * after < 0, (before != 0) & (after == 0), (before == 0) & (after != 0)
    return {name: int(kind.sum()) for name, kind in zip(_PAIRS, kinds, strict=True)}
