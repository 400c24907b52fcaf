import pytest

from pawl.components.config.schema import HealthSettings
from pawl.components.metrics.health import diagnose

WELL = {"loss": 0.1, "reward": 0.5, "groups/mixed": 0.25, "token_mult_prob_error": 1.01, "skipped_updates": 0}
WELL |= {"grader_errors": 3, "grader_timeouts": 1, "generated_samples": 10, "updates": 1, "global_valid_toks": 9}


def line(**changes):
    return {f"train/{name}": value for name, value in (WELL | changes).items()}


@pytest.mark.parametrize(
    ("setting", "sick", "reason"),
    [
        ("flat_reward_steps", {"groups/mixed": 0.0}, "same reward"),
        ("flat_reward_steps", {"global_valid_toks": 0}, "every sample out of the loss"),
        ("failing_grader_steps", {"grader_timeouts": 2}, "gradings failed"),
        ("non_finite_steps", {"skipped_updates": 1}, "not finite"),
        ("drift_steps", {"token_mult_prob_error": 1.6}, "drifted apart"),
        ("drift_steps", {"token_mult_prob_error": None}, "drifted apart"),
    ],
)
def test_only_an_unbroken_row_of_bad_steps_stops_a_run(setting, sick, reason):
    settings, bad = HealthSettings(**{setting: 4}), [line(**sick)]
    assert reason in diagnose([line(), *bad * 4], settings, 10)
    assert setting in diagnose(bad * 4, settings, 10)
    assert diagnose(bad * 3, settings, 10) is None
    assert diagnose([*bad * 9, line(), *bad * 3], settings, 10) is None
    assert diagnose(bad * 99, HealthSettings(**{setting: None}), 10) is None


def test_collecting_needs_no_differences_in_reward():
    collected = {f"train/{name}": 0 for name in ("reward", "groups/mixed", "grader_errors", "grader_timeouts")}
    assert diagnose([collected] * 99, HealthSettings(), 10) is None


def test_with_one_sample_per_prompt_rewards_need_differ_only_between_prompts():
    for spread, stops in ((1.0, False), (0.0, True)):
        lines = [line(**{"groups/mixed": 0.0, "reward_range": spread})] * 99
        assert bool(diagnose(lines, HealthSettings(), 1)) == stops
