import numpy as np
import pytest
import torch

from pawl.components.advantages import grpo_advantages
from pawl.components.recipe.algorithms import AdvantageSettings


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
