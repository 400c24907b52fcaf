"""A metric's values over steps, and tests of whether two stretches of them differ by more than noise."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, variance
from typing import Any

Line = Mapping[str, Any]
# The samples of one prompt are alike, so about three of them tell as much as one independent sample.
_SAMPLES_PER_OBSERVATION = 3


@dataclass(frozen=True)
class Stretch:
    """A metric's values at consecutive measurements, and the number of independent observations behind them."""

    steps: Sequence[int] = ()
    values: Sequence[float] = ()
    counts: Sequence[float] = ()

    @classmethod
    def of(cls, lines: Sequence[Line], name: str) -> "Stretch":
        """Return all finite values of a metric."""
        found = [line for line in lines if line.get(name) is not None]
        if name.startswith("validation/"):
            counts = [line.get("validation/graded_rows") or line.get("validation/samples") or 1 for line in found]
        else:
            counts = [(line.get("train/generated_samples") or 1) / _SAMPLES_PER_OBSERVATION for line in found]
        return cls([line["step"] for line in found], [line[name] for line in found], counts)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, part: slice) -> "Stretch":
        return Stretch(self.steps[part], self.values[part], self.counts[part])

    def __str__(self) -> str:
        first, last = self.steps[0], self.steps[-1]
        return f"{self.mean:z.3g} ({f'step {first}' if first == last else f'steps {first}-{last}'})"

    @property
    def mean(self) -> float:
        return fmean(self.values)

    def ends(self, most: int) -> tuple["Stretch", "Stretch"]:
        """Return the first and the last third, each of at most `most` values."""
        width = max(1, min(len(self) // 3, most))
        return self[:width], self[-width:]

    def before(self, end: "Stretch") -> list["Stretch"]:
        """Return adjoining stretches of the same length as `end`, which cover the values before it."""
        width = len(end)
        return [self[start : start + width] for start in range(0, len(self) - 2 * width + 1, width)]


def rise(before: Stretch, after: Stretch, spread: float | None = None) -> float:
    """Return the rise of the mean in standard errors.

    `spread` is the standard deviation of one observation. Without it the values are taken for shares. The scatter
    between steps is used instead where it is larger.
    """
    sizes, gain = (sum(before.counts), sum(after.counts)), after.mean - before.mean
    if spread is None:
        share = min(max((before.mean * sizes[0] + after.mean * sizes[1]) / sum(sizes), 0.0), 1.0)
        spread = math.sqrt(share * (1 - share))
    error = spread * math.sqrt(1 / sizes[0] + 1 / sizes[1])
    if min(len(before), len(after)) > 2:
        error = max(error, math.sqrt(sum(variance(some.values) / len(some) for some in (before, after))))
    return gain / error if error else 0.0 if math.isclose(gain, 0, abs_tol=1e-9) else math.copysign(math.inf, gain)
