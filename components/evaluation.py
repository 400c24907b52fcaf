"""Statistics of held-out scores. The row is the unit throughout, since a row's samples are not independent."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

_Z = 1.959964  # For 95%.
_RESAMPLES = 4000


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """A 95% interval for the mean: Wilson's if every score is 0 or 1, and otherwise by the bootstrap."""
    if not set(scores) <= {0, 1}:
        return _bootstrap(scores)
    count, right = len(scores), sum(scores)
    centre, reach = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return max((centre - reach) / (count + _Z**2), 0.0), min((centre + reach) / (count + _Z**2), 1.0)


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """The chance that k of these samples, drawn without replacement, hold one with a reward above 0."""
    return 1 - math.comb(sum(reward <= 0 for reward in rewards), k) / math.comb(len(rewards), k)


def majority_reward(answers: Sequence[Hashable | None], rewards: Sequence[float]) -> float:
    """The reward of the commonest answer, averaged over a tie. None is no answer, and has no vote."""
    votes = defaultdict(list)
    for answer, reward in zip(answers, rewards, strict=True):
        if answer is not None:
            votes[answer].append(reward)
    most = max(map(len, votes.values()), default=0)
    return float(np.mean([x for same in votes.values() if len(same) == most for x in same] or rewards))


def paired_difference(scores: Sequence[float], others: Sequence[float]) -> dict[str, float]:
    """Of two models on the same rows. `p_value` is the two-sided sign test's, over the rows that differ."""
    differences = np.subtract(scores, others)
    higher, lower = int((differences > 0).sum()), int((differences < 0).sum())
    tail = sum(math.comb(higher + lower, count) for count in range(min(higher, lower) + 1))
    low, high = _bootstrap(differences.tolist())
    return {
        "mean": float(differences.mean()),
        "low": low,
        "high": high,
        "rows_higher": higher,
        "rows_lower": lower,
        "p_value": min(2 * tail / 2 ** (higher + lower), 1.0),
        "samples": len(differences),
    }


def _bootstrap(scores: Sequence[float]) -> tuple[float, float]:
    values, random = np.sort(scores), np.random.default_rng(0)  # Sorted, so that the rows' order does not matter.
    means = [random.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
