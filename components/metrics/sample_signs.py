"""Signs of trouble in one step's samples: one output for every prompt, and a reward that follows length."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pawl.components.records import Row

_FEWEST_SAMPLES, _FEWEST_REWARDS = 16, 4


@dataclass(frozen=True)
class StepSamples:
    """Some of one step's lines from `rollouts/` or `validation/`."""

    step: int
    rows: Sequence[Row]

    @property
    def graded(self) -> list[Row]:
        return [row for row in self.rows if row["reward"] is not None and not row["error"]]

    @property
    def prompts(self) -> int:
        """The number of different prompts. Rows with images may differ in nothing else."""
        return len({(row["prompt"], *row.get("media", ())) for row in self.rows})

    def commonest(self) -> list[Row]:
        """Return the samples that have the commonest completion. An episode's last turn says little, so none counts."""
        rows = [row for row in self.rows if row.get("turns", 1) <= 1]
        counts = Counter(row["completion"].strip() for row in rows).most_common(1)
        return [row for row in rows if row["completion"].strip() == counts[0][0]]

    def length_correlation(self) -> float | None:
        """Return the rank correlation of reward and length, in tokens or characters, whichever is stronger.

        It is 0 if the rewards fall into two clusters, as right and wrong answers do, and None if they hardly vary.
        """
        rows = self.graded
        levels = sorted({row["reward"] for row in rows})
        if len(rows) < _FEWEST_SAMPLES or len(levels) < _FEWEST_REWARDS:
            return None
        if max(high - low for low, high in pairwise(levels)) > (levels[-1] - levels[0]) / 2:
            return 0.0
        rewards = _ranks([row["reward"] for row in rows])
        tokens = [len(row["token_ids"]) - row["prompt_length"] for row in rows]
        lengths = [some for some in (tokens, [len(row["completion"]) for row in rows]) if len(set(some)) > 1]
        return max((float(np.corrcoef(rewards, _ranks(some))[0, 1]) for some in lengths), key=abs, default=0.0)


def _ranks(values: Sequence[float]) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of their ranks."""
    _, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[positions])
