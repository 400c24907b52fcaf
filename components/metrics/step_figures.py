"""The figures of a step that people are shown, with their labels and formats."""

from collections.abc import Iterator
from typing import NamedTuple

from pawl.components.core.handles import Metrics
from pawl.components.metrics.sample_scores import with_display_names


class Figure(NamedTuple):
    label: str
    text: str
    is_component: bool = False


# By name within `train/` or `validation/`, in the order shown. Components follow the reward.
_ON_POLICY = {
    "accuracy": "accuracy",
    "reward": "reward",
    "teacher_gap": "teacher gap",
    "kd_loss": "kd loss",
    "mean_gen_tokens_per_sample": "length",
    "avg_length": "length",
    "avg_turns_per_sample": "turns",
    "truncation_rate": "truncated",
    "entropy": "entropy",
    "kl_penalty": "KL",
    "critic/loss": "critic loss",
    "grad_norm": "grad norm",
}
_OFFLINE = {
    "loss": "loss",
    "kd_loss": "kd loss",
    "ce_loss": "ce loss",
    "accuracy": "accuracy",
    "rewards_chosen_mean": "chosen",
    "rewards_rejected_mean": "rejected",
    "rewards_desirable_mean": "desirable",
    "rewards_undesirable_mean": "undesirable",
    "rewards_margin": "margin",
    "kl": "kl",
    "global_valid_toks": "tokens",
    "lr": "lr",
    "grad_norm": "grad norm",
}
_FORMATS = {"length": ".1f", "turns": ".1f", "truncated": ".0%", "tokens": ".0f", "lr": ".1e", "KL": ".4f"}


def step_figures(metrics: Metrics, section: str, has_kl: bool = True) -> list[Figure]:
    """Return the figures under `train` or `validation`. A run without a KL term logs 0 for it, which is not shown."""
    named = with_display_names(metrics).items()
    values = {name.removeprefix(f"{section}/"): x for name, x in named if name.startswith(f"{section}/")}

    def figures() -> Iterator[Figure]:
        for name, label in (_ON_POLICY if "truncation_rate" in values else _OFFLINE).items():
            if name in values:
                yield Figure(label, "off" if label == "KL" and not has_kl else _text(values[name], label))
            if name == "reward":
                components = sorted(x for x in values if x.startswith("rewards/"))
                yield from (Figure(_printable(x.removeprefix("rewards/")), _text(values[x]), True) for x in components)
        if failed := (values.get("grader_errors") or 0) + (values.get("grader_timeouts") or 0):
            yield Figure("failed", f"{failed:.0f}")
        if values.get("graded_rows") not in (None, values.get("samples")):
            yield Figure("on", f"{values['graded_rows']} of {values['samples']} rows")

    return list(figures())


def clock(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"


def _text(value: float | None, label: str = "") -> str:
    if value is None:
        return "nan"
    if label in _FORMATS and (label != "KL" or abs(value) < 10):
        return format(value, _FORMATS[label])
    size = abs(value)
    return format(value, "z.3f" if size < 10 else ".1f" if size < 1000 else ".0f" if size < 1e6 else ".0e")


def _printable(name: str) -> str:
    """Shorten a component's name and blank its control characters, since a reward may return any key."""
    text = "".join(char if char.isprintable() else " " for char in name)
    return text if len(text) <= 40 else f"{text[:37]}..."
