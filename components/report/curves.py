"""A run's curves and its time by stage, from the lines of `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from pawl.components.metrics.sample_scores import with_display_names

Line = Mapping[str, Any]
_TIMING, _TOTAL = "timing/train/", "timing/train/total_step_time"
# The tasks whose time is stored under NeMo RL's name.
_TASKS = {
    "prepare_for_generation/total": "sync_weights",
    "generation": "generate",
    "policy_and_reference_logprobs": "logprob",
    "policy_training": "train",
}


def curves(lines: Sequence[Line], most_points: int) -> dict[str, dict[str, Any]]:
    """Return each metric's curve. A longer one gets the mean, the lowest and the highest of each span of steps."""
    points: dict[str, tuple[list[int], list[float | None]]] = defaultdict(lambda: ([], []))
    for line in lines:
        for name, value in with_display_names(line).items():
            if name != "step" and (value is None or isinstance(value, int | float)):
                points[name][0].append(line["step"])
                points[name][1].append(value)
    return {name: _thinned(steps, values, most_points) for name, (steps, values) in sorted(points.items())}


def clock(lines: Sequence[Line], most_points: int) -> dict[str, list[float]]:
    """Return the seconds spent in steps by the end of each step, for at most this many steps and the last."""
    seconds, stride = list(accumulate(line.get(_TOTAL) or 0.0 for line in lines)), len(lines) // most_points + 1
    kept = sorted({*range(0, len(lines), stride), len(lines) - 1} - {-1})
    return {"steps": [lines[index]["step"] for index in kept], "seconds": [_rounded(seconds[index]) for index in kept]}


def stage_seconds(lines: Sequence[Line]) -> dict[str, float]:
    """Return the seconds of each task over all steps. `other` is the rest of the steps' time."""
    totals: dict[str, float] = defaultdict(float)
    for line in lines:
        for name, seconds in line.items():
            if name.startswith(_TIMING):
                totals[name.removeprefix(_TIMING)] += seconds or 0.0
    whole = totals.pop(_TOTAL.removeprefix(_TIMING), 0.0)
    rest = {"other": max(whole - sum(totals.values()), 0.0)} if whole else {}
    return {_TASKS.get(name, name): seconds for name, seconds in totals.items()} | rest


def _thinned(steps: list[int], values: list[float | None], most_points: int) -> dict[str, Any]:
    curve: dict[str, Any] = {"not_finite": values.count(None)}
    if len(steps) <= most_points:
        return curve | {"steps": steps, "values": [None if x is None else _rounded(x) for x in values]}
    bounds = list(pairwise(index * len(steps) // most_points for index in range(most_points + 1)))
    spans = [[x for x in values[start:end] if x is not None] for start, end in bounds]
    return curve | {
        "steps": [steps[end - 1] for _, end in bounds],
        "values": [_rounded(sum(span) / len(span)) if span else None for span in spans],
        "low": [_rounded(min(span)) if span else None for span in spans],
        "high": [_rounded(max(span)) if span else None for span in spans],
    }


def _rounded(value: float) -> float:
    return float(f"{value:.6g}")
