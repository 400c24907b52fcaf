from dataclasses import replace

import numpy as np
import pytest
import torch

from pawl.components.advantages.groups import grpo_advantages
from pawl.components.algorithms.base import build_algorithm
from pawl.components.config.algorithms import AdvantageSettings
from pawl.components.errors import PawlError
from pawl.components.records import (
    ADVANTAGES,
    OLD_LOGPROBS,
    REFERENCE_LOGPROBS,
    RETURNS,
    SAMPLER_LOGPROBS,
    VALUES,
    Grade,
)
from tests.reference import graded_samples

ESTIMATORS = ["grpo", "dapo", "gdpo", "reinforce_plus_plus", "rloo", "dr_grpo", "ppo"]


def advantages(rewards, groups=None, device="cpu", **settings):
    rewards = torch.tensor(rewards, dtype=torch.float64, device=device)
    groups = torch.tensor([0] * len(rewards) if groups is None else groups, device=device)
    result = grpo_advantages(rewards, groups, AdvantageSettings(**settings)).advantages
    assert result.device == rewards.device
    return result.cpu().numpy()


@pytest.mark.parametrize("seed", range(10))
def test_default_matches_a_float64_loop(seed, device):
    random = np.random.default_rng(seed)
    rewards, groups = random.normal(100, 0.01, 30), random.integers(0, 9, 30) * 7
    expected = np.zeros(30)
    for row in range(30):
        others = rewards[(groups == groups[row]) & (np.arange(30) != row)]
        if len(others):
            expected[row] = (rewards[row] - others.mean()) / (rewards[groups == groups[row]].std(ddof=1) + 1e-6)
    np.testing.assert_allclose(advantages(rewards, groups, device), expected, atol=1e-8)


@pytest.mark.parametrize("rewards", [[1, 0, 0.001, 0], [1] + [0.3] * 7, [1, 1 + 1e-12, 1], [1e30, 0, 0]])
def test_default_stays_bounded_when_peers_nearly_agree(rewards):
    assert np.abs(advantages(rewards)).max() <= len(rewards) ** 0.5 + 1e-9


def test_nemo_scaling_is_an_option():
    assert advantages([1, 0, 0.001, 0], scale="peer_std")[0] == pytest.approx(1728, abs=1)


@pytest.mark.parametrize("baseline", ["leave_one_out", "mean"])
def test_equal_rewards_give_exactly_zero(baseline):
    assert not advantages([0.1] * 7, baseline=baseline).any()


@pytest.fixture
def estimate(recipe_with, device):
    def run(samples, overrides):
        recipe = recipe_with("rollout.max_new_tokens=50", *overrides.split())
        notes = build_algorithm(recipe).estimator(samples, device).notes
        return [sample.annotated(notes[sample.id]) for sample in samples]

    return run


def trained(samples, column=ADVANTAGES):
    return np.concatenate([sample.columns[column][sample.loss_mask] for sample in samples])


def test_gae_matches_a_float64_loop_across_gaps(estimate):
    settings = "algorithm.type=ppo algorithm.kl_coef=0.1 algorithm.advantage.gamma=0.9 algorithm.advantage.whiten=false"
    for sample in estimate(graded_samples(), settings):
        values, old, reference = (trained([sample], name) for name in (VALUES, OLD_LOGPROBS, REFERENCE_LOGPROBS))
        rewards, expected, later = -0.1 * (old - reference), [0.0], 0.0
        rewards[-1] += sample.grade.reward
        for reward, value in zip(rewards[::-1], values[::-1], strict=True):
            expected.insert(0, reward + 0.9 * later - value + 0.9 * 0.95 * expected[0])
            later = value
        np.testing.assert_allclose(trained([sample]), expected[:-1], atol=1e-6)
        np.testing.assert_allclose(trained([sample], RETURNS), values + expected[:-1], atol=1e-6)


def test_rloo_takes_the_divergence_from_the_reward_and_leaves_one_out(estimate):
    samples = estimate(graded_samples(), "algorithm.type=rloo algorithm.kl_coef=0.1")[:4]
    gaps = [(trained([s], OLD_LOGPROBS) - trained([s], REFERENCE_LOGPROBS)).sum() for s in samples]
    rewards = np.array([sample.grade.reward for sample in samples]) - 0.1 * np.array(gaps)
    np.testing.assert_allclose([trained([s])[0] for s in samples], rewards - (rewards.sum() - rewards) / 3, atol=1e-6)


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("spread", [0, 1e-12])
def test_with_no_spread_or_one_token_or_nothing_advantages_stay_bounded(estimate, name, spread):
    flat = [
        replace(s, grade=Grade(x := 0.3 + spread * n, {"a": x, "b": 0}), columns=s.columns | {VALUES: s.spread(0.3)})
        for n, s in enumerate(graded_samples())
    ]
    assert np.abs(trained(estimate(flat, f"algorithm.type={name}"))).max() <= (0.05 if spread or name == "ppo" else 0)
    one_token = replace(flat[0], loss_mask=np.arange(len(flat[0].token_ids)) == len(flat[0].token_ids) - 1)
    assert trained(estimate([one_token], f"algorithm.type={name}")).tolist() == [0]
    assert not trained(estimate([replace(s, weight=0.0) for s in flat], f"algorithm.type={name}")).any()


@pytest.mark.parametrize("name", ESTIMATORS)
def test_an_excluded_sample_is_in_no_baseline_and_no_whitening(estimate, name):
    samples = graded_samples()
    outlier = replace(samples[0], id="0-9", grade=Grade(1e6, {"a": 1e6}))
    expected = trained(estimate(samples, f"algorithm.type={name}"))
    for extra, setting in (
        (replace(outlier, weight=0.0), ""),
        (replace(outlier, finish_reason="length"), "algorithm.shaping.truncated=exclude"),
    ):
        uncut = [replace(sample, finish_reason="stop") for sample in samples]
        *others, left_out = estimate([*uncut, extra], f"algorithm.type={name} {setting}")
        np.testing.assert_allclose(trained(others), expected, atol=1e-6)
        assert left_out.weight == 0


def test_overlong_filtering_masks_a_sample_but_keeps_it_in_the_baseline(estimate):
    plain, masked = (estimate(graded_samples(), x) for x in ("", "algorithm.shaping.truncated=mask"))
    assert [sample.weight for sample in masked] == [sample.finish_reason == "stop" for sample in plain]
    np.testing.assert_array_equal(trained(masked), trained(plain))


def test_cutting_off_never_raises_a_reward(estimate):
    cut = [replace(graded_samples()[0], grade=Grade(-1.0), finish_reason="length")]
    raw = "algorithm.advantage.baseline=none algorithm.advantage.scale=none algorithm.shaping.truncated_factor=0.5"
    assert trained(estimate(cut, raw))[0] == -1.5
    assert trained(estimate(cut, f"{raw} algorithm.shaping.truncated_negative=scale"))[0] == -0.5


def test_gdpo_names_the_reward_that_it_lacks(estimate):
    with pytest.raises(PawlError, match=r"weights names c\. The reward returned a, b"):
        estimate(graded_samples(), "algorithm.type=gdpo algorithm.advantage.weights.c=2")
    with pytest.raises(PawlError, match="returned one number"):
        estimate([replace(s, grade=Grade(1.0)) for s in graded_samples()], "algorithm.type=gdpo")


def test_a_token_that_the_filter_removed_is_no_mismatch(estimate):
    sample = max(graded_samples(), key=lambda sample: sample.num_trained)
    old = np.append(sample.columns[SAMPLER_LOGPROBS][:-1], -np.inf)
    samples = [replace(sample, columns=sample.columns | {OLD_LOGPROBS: old}), replace(sample, id="off")]
    assert [x.weight for x in estimate(samples, "algorithm.shaping.max_prob_error=1.01")] == [1, 0]
