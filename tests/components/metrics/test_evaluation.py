from itertools import combinations

import numpy as np
import pytest
from scipy import stats

from pawl.components.metrics.evaluation import interval, majority_reward, paired_difference, pass_at


@pytest.mark.parametrize(("right", "count"), [(0, 10), (10, 10), (1, 1), (81, 263)])
def test_right_or_wrong_scores_get_wilson_s_interval(right, count):
    expected = stats.binomtest(right, count).proportion_ci(method="wilson")
    assert interval([1.0] * right + [0.0] * (count - right)) == pytest.approx(tuple(expected), abs=1e-6)


def test_other_scores_get_an_interval_close_to_student_s_whatever_their_order():
    scores = np.random.default_rng(0).normal(3, 2, 300).tolist()
    expected = stats.ttest_1samp(scores, 0).confidence_interval()
    assert interval(scores) == pytest.approx(tuple(expected), abs=0.02)
    assert interval(scores[::-1]) == interval(scores)


@pytest.mark.parametrize("k", [1, 2, 4, 6])
def test_pass_at_k_is_the_share_of_subsets_with_a_success(k):
    rewards = [0, 1, 0, -1, 0.5, 0]
    assert pass_at(k, rewards) == pytest.approx(np.mean([max(some) > 0 for some in combinations(rewards, k)]))


@pytest.mark.parametrize(
    ("answers", "expected"), [("7788", 0.5), ("7889", 0), ("7789", 1), ([None, None, None, "7"], 1), ([None] * 2, 0)]
)
def test_the_commonest_answer_decides(answers, expected):
    assert majority_reward(answers, [float(answer == "7") for answer in answers]) == expected


def test_two_models_are_compared_row_by_row():
    result = paired_difference([1] * 9 + [0] * 2 + [1] * 30, [0] * 9 + [1] * 2 + [1] * 30)
    assert (result["mean"], result["rows_higher"], result["rows_lower"]) == (pytest.approx(7 / 41), 9, 2)
    assert result["p_value"] == pytest.approx(stats.binomtest(9, 11).pvalue)
    assert 0 < result["low"] < result["mean"] < result["high"] < 0.4
    assert paired_difference([1, 0], [1, 0])["p_value"] == 1
