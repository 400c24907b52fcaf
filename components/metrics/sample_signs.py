"""Signs of trouble in one step's samples: one output for every prompt, and a reward that follows length."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from pawl.components.records import Row

_FEWEST_SAMPLES, _FEWEST_REWARDS, _FEWEST_ON_A_SIDE = 16, 4, 3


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
        """Return the rank correlation of reward and length, by whichever measure of length is strongest.

        It is 0 if the rewards fall into two clusters, as right and wrong answers do, and None if they hardly vary.
        """
        rows = self.graded
        levels = sorted({row["reward"] for row in rows})
        if len(rows) < _FEWEST_SAMPLES or len(levels) < _FEWEST_REWARDS:
            return None
        if max(high - low for low, high in pairwise(levels)) > (levels[-1] - levels[0]) / 2:
            return 0.0
        rewards = np.array([row["reward"] for row in rows])
        return max((_correlation(rewards, lengths) for lengths in _lengths(rows)), key=abs)


def has_best_length(steps: Sequence[StepSamples]) -> bool:
    """Return whether the reward falls on both sides of one length, as it does if the task asks for that length."""
    rows = [row for step in steps for row in step.graded]
    rewards = np.array([row["reward"] for row in rows])
    for lengths in _lengths(rows) if rows else ():
        best = lengths[rewards == rewards.max()]
        sides = (lengths <= best.min(), lengths < best.min(), 1), (lengths >= best.max(), lengths > best.max(), -1)
        if all(
            beyond.sum() >= _FEWEST_ON_A_SIDE and sign * _correlation(rewards[side], lengths[side]) >= 0.9
            for side, beyond, sign in sides
        ):
            return True
    return False


def _lengths(rows: Sequence[Row]) -> list[np.ndarray]:
    """Return the samples' lengths in tokens, in characters and in words."""
    tokens, texts = [len(row["token_ids"]) - row["prompt_length"] for row in rows], [row["completion"] for row in rows]
    return [np.array(some) for some in (tokens, [len(x) for x in texts], [len(x.split()) for x in texts])]


def _correlation(rewards: np.ndarray, lengths: np.ndarray) -> float:
    """Return the rank correlation, or 0 if either does not vary."""
    return float(np.corrcoef(_ranks(rewards), _ranks(lengths))[0, 1]) if np.ptp(rewards) and np.ptp(lengths) else 0.0


def _ranks(values: np.ndarray) -> np.ndarray:
    """Return each value's rank. Equal values share the mean of their ranks."""
    _, positions, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - (counts - 1) / 2)[positions])
