"""The table that compares several runs, for `pawl status` and at the end of a sweep."""

import json
from collections.abc import Iterator
from typing import Any

from pawl.cli.output import aligned, field_lines, shortened

_MOST_SETTINGS = 4  # More than these get a table of their own.
_TRAINING = {"REWARD": "train/reward", "LOSS": "train/loss", "ENTROPY": "train/entropy"}

Run = dict[str, Any]


def comparison_lines(result: dict[str, Any]) -> list[str]:
    """Describe the result of `pipelines.status` for several runs: a row for each, and then what went wrong."""
    from pawl.components.runs.sweeps.record import short_keys

    runs, keys = result["runs"], result["differing"]
    columns = short_keys(keys) if len(keys) <= _MOST_SETTINGS else {}
    outcomes = [_outcome(run) for run in runs]
    names = [name for name in outcomes[0] if any(outcome[name] for outcome in outcomes)]
    rows = [
        [_name(run), *(_setting(run, key) for key in columns), *(outcome[name] for name in names)]
        for run, outcome in zip(runs, outcomes, strict=True)
    ]
    lines = aligned([["RUN", *map(shortened, columns.values()), *names], *rows], has_heading=True)
    if keys and not columns:
        settings = [[shortened(key), *(_setting(run, key) for run in runs)] for key in keys]
        lines += ["", *aligned([["SETTING", *map(_name, runs)], *settings], has_heading=True)]
    if notes := [(_name(run), shortened(note, 1000)) for run in runs for note in _notes(run)]:
        lines += ["", *field_lines(notes)]
    return lines


def _name(run: Run) -> str:
    return shortened(run["name"])


def _setting(run: Run, key: str) -> str:
    value = run["settings"][key]
    text = "-" if value is None else value if isinstance(value, str) else json.dumps(value, default=str)
    return shortened(text if len(text) <= 40 else f"...{text[-37:]}" if "/" in text else f"{text[:37]}...")


def _outcome(run: Run) -> dict[str, str]:
    from pawl.pipelines.commands.status import trend

    metrics, found = run["metrics"], trend(run)
    values = {heading: metrics.get(name) for heading, name in _TRAINING.items()}
    if "train/reward" in metrics:
        values["LOSS"] = None  # A policy gradient's loss says nothing about the run.
    name, ends = next(iter(found.metrics.items()), ("", [])) if found else ("", [])
    return {
        "STATE": run["state"],
        "STEP": f"{run['step']}/{run['total_steps']}" if run["total_steps"] else "",
        **{heading: "" if value is None else f"{value:.3f}" for heading, value in values.items()},
        "VALIDATION": f"{name} {' -> '.join(f'{value:.3f}' for value in ends)}".strip(),
        "WARNING": ", ".join(dict.fromkeys(found["category"] for found in run.get("diagnoses", ()))),
    }


def _notes(run: Run) -> Iterator[str]:
    yield from (found["message"] for found in run.get("diagnoses", ()))
    if run.get("stop_reason"):
        yield f"Stopped early: {run['stop_reason']}."
    if run["error"]:
        yield run["error"]
