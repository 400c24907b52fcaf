"""Health checks, which detect from a run's latest metrics that it can no longer learn."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from pawl.components.config.schema import HealthSettings

Line = Mapping[str, Any]
_FAILING_SHARE = 0.5


def longest_window(settings: HealthSettings) -> int:
    windows = settings.flat_reward_steps, settings.failing_grader_steps, settings.drift_steps, settings.non_finite_steps
    return max(window or 0 for window in (*windows, settings.untaught_steps))


def diagnose(lines: Sequence[Line], settings: HealthSettings, samples_per_prompt: int) -> str | None:
    """Return why the run should stop, or None. `lines` are the metrics of its latest steps, oldest first."""

    def lasts(steps: int | None, is_bad: Callable[[Line], bool]) -> bool:
        return steps is not None and len(lines) >= steps and all(is_bad(line) for line in list(lines)[-steps:])

    def graders_fail(line: Line) -> bool:
        failures = line.get("train/grader_errors", 0) + line.get("train/grader_timeouts", 0)
        return failures >= _FAILING_SHARE * line.get("train/generated_samples", 1)

    def is_flat(line: Line) -> bool:
        spread = line.get("train/groups/mixed" if samples_per_prompt > 1 else "train/reward_range")
        return "train/updates" in line and spread == 0 and "train/teacher_coverage" not in line

    def has_idle_teacher(line: Line) -> bool:
        return any(value == 0 for name, value in line.items() if name.endswith("teacher_coverage"))

    def drifts(line: Line) -> bool:
        error = line.get("train/token_mult_prob_error", 1.0)
        return error is None or error > settings.max_prob_error

    if lasts(settings.failing_grader_steps, graders_fail):
        return (
            f"At least half of the gradings failed in each of the last {settings.failing_grader_steps} steps. "
            "Their errors are in rollouts/. (health.failing_grader_steps)"
        )
    if lasts(settings.non_finite_steps, lambda line: bool(line.get("train/skipped_updates"))):
        return (
            f"The gradient was not finite in each of the last {settings.non_finite_steps} steps. Look for huge "
            "rewards or coefficients, or fork with a lower learning rate. (health.non_finite_steps)"
        )
    if lasts(settings.untaught_steps, has_idle_teacher):
        return (
            f"A teacher has scored no token for {settings.untaught_steps} steps. The prompts may be beyond its "
            "context, or its tokenizer may change the text. (health.untaught_steps)"
        )
    if lasts(settings.drift_steps, drifts):
        return (
            f"Sampler and trainer have drifted apart: in each of the last {settings.drift_steps} steps, "
            f"train/token_mult_prob_error was above {settings.max_prob_error:g}. (health.drift_steps)"
        )
    if lasts(settings.flat_reward_steps, lambda line: "train/updates" in line and not line["train/global_valid_toks"]):
        return (
            f"For {settings.flat_reward_steps} steps algorithm.shaping has left every sample out of the loss. "
            "See train/truncation_rate and train/max_seq_mult_prob_error. (health.flat_reward_steps)"
        )
    if lasts(settings.flat_reward_steps, is_flat):
        return (
            f"For {settings.flat_reward_steps} steps every sample of a prompt has had the same reward (lately "
            f"{lines[-1]['train/reward']:g} on average), so there is nothing to learn from. The task may be too hard, "
            "too easy or wrongly graded. (health.flat_reward_steps)"
        )
    return None
