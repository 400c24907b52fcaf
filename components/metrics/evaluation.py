"""Statistics of held-out scores. The row is the unit throughout, since a row's samples are not independent."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

_Z = 1.959964  # For 95%.
_RESAMPLES = 4000
_PERMUTATIONS = 2**14
SIGNIFICANCE = 0.05  # A lead with a higher two-sided p-value is within the noise.


def interval(scores: Sequence[float]) -> tuple[float, float]:
    """Return a 95% interval for the mean: Wilson's if every score is 0 or 1, and otherwise a bootstrap one."""
    if not set(scores) <= {0, 1}:
        return _bootstrap(scores)
    count, right = len(scores), sum(scores)
    centre, reach = right + _Z**2 / 2, _Z * math.sqrt(right * (count - right) / count + _Z**2 / 4)
    return max((centre - reach) / (count + _Z**2), 0.0), min((centre + reach) / (count + _Z**2), 1.0)


def pass_at(k: int, rewards: Sequence[float]) -> float:
    """Return the chance that k of these samples, drawn without replacement, include a reward above 0."""
    return 1 - math.comb(sum(reward <= 0 for reward in rewards), k) / math.comb(len(rewards), k)


def majority_reward(answers: Sequence[Hashable | None], rewards: Sequence[float]) -> float:
    """Return the reward of the commonest answer, averaged over a tie. A sample with no answer has no vote."""
    votes = defaultdict(list)
    for answer, reward in zip(answers, rewards, strict=True):
        if answer is not None:
            votes[answer].append(reward)
    most = max(map(len, votes.values()), default=0)
    return float(np.mean([x for same in votes.values() if len(same) == most for x in same] or rewards))


def paired_difference(scores: Sequence[float], others: Sequence[float]) -> dict[str, float]:
    """Compare two models' scores on the same rows. `p_value` is the sign test's, over the rows that differ."""
    differences = np.subtract(scores, others)
    higher, lower = int((differences > 0).sum()), int((differences < 0).sum())
    low, high = _bootstrap(differences.tolist())
    return {
        "mean": float(differences.mean()),
        "low": low,
        "high": high,
        "rows_higher": higher,
        "rows_lower": lower,
        "p_value": _sign_test(higher, lower),
        "permutation_p_value": permutation_p_value(differences.tolist()),
        "samples": len(differences),
    }


def permutation_p_value(differences: Sequence[float]) -> float:
    """Return the two-sided paired permutation test's p-value for the mean of these differences.

    Unlike the sign test it weighs each row by its difference. For scores of 0 and 1 the two are the same.
    """
    values = np.sort([x for x in differences if x])
    if len(set(np.abs(values))) <= 1:
        return _sign_test(int((values > 0).sum()), int((values < 0).sum()))
    observed = abs(values.sum()) - 1e-9 * np.abs(values).sum()  # A tie must survive rounding.
    if 2 ** len(values) <= _PERMUTATIONS:
        flips = np.arange(2 ** len(values))[:, None] >> np.arange(len(values)) & 1
        return float((np.abs((1 - 2 * flips) @ values) >= observed).mean())
    random = np.random.default_rng(0)
    totals = np.array([(1 - 2 * random.integers(2, size=len(values))) @ values for _ in range(_PERMUTATIONS)])
    return float(((np.abs(totals) >= observed).sum() + 1) / (_PERMUTATIONS + 1))


def _sign_test(higher: int, lower: int) -> float:
    tail = sum(math.comb(higher + lower, count) for count in range(min(higher, lower) + 1))
    return min(2 * tail / 2 ** (higher + lower), 1.0)


def _bootstrap(scores: Sequence[float]) -> tuple[float, float]:
    values, random = np.sort(scores), np.random.default_rng(0)  # Sorted, so that the rows' order does not matter.
    means = [random.choice(values, len(values)).mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)
