"""The text that sums up a run, for `pawl status` and at the end of training."""

import shlex
import shutil
import sys
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pawl.cli.output import field_lines, shortened

_LABEL_WIDTH = 14


def print_result(run: dict[str, Any]) -> None:
    """Print a held-out sample from before and after training, the run's status, and where the UIs are."""
    from pawl.pipelines.commands.status import before_and_after
    from pawl.pipelines.commands.ui import where_to_look

    print()
    if pair := before_and_after(run):
        gained = pair[1]["reward"] > pair[0]["reward"]
        heading = "The held-out prompt that gained most" if gained else "No held-out prompt gained. One of them"
        print(f"{heading}: {shortened(pair[0]['prompt'])}")
        for label, row in zip(("before", "after"), pair, strict=True):
            print(f"  {label:6} (reward {row['reward']:g}): {shortened(row['completion'])}")
        print()
    print(*field_lines([*_status_fields(run), *where_to_look(Path(run["run_dir"])).items()]), sep="\n")


def status_lines(run: dict[str, Any]) -> list[str]:
    """Describe the result of `pipelines.status`."""
    return field_lines(_status_fields(run))


def _status_fields(run: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from pawl.components.runs.forks import as_ranges
    from pawl.pipelines.commands.status import trend

    yield "Run", run["run_dir"]
    yield "State", f"{run['state']} at step {run['step']} of {run['total_steps']}"
    if run["error"]:
        yield "Error", run["error"]
    if run["stop_reason"]:
        yield from _wrapped("Ended early", shortened(run["stop_reason"]))
    yield from _diagnosis_fields(run["diagnoses"])
    metrics = run["metrics"]
    if (reward := metrics.get("train/reward")) is not None:
        yield "Reward", f"{reward:.3f}"
    elif (gap := metrics.get("train/teacher_gap")) is not None:
        yield "Teacher gap", f"{gap:.3f}"
    elif "train/loss" in metrics:
        yield "Loss", "not finite" if metrics["train/loss"] is None else f"{metrics['train/loss']:.3f}"
    if found := trend(run):
        rows = ", on the {} of {} rows that were graded".format(*found.rows) if found.rows else ""
        for name, values in found.metrics.items():
            points = (f"{value:.3f} (step {step})" for value, step in zip(values, found.steps, strict=True))
            yield "Validation", f"{name} {' -> '.join(points)}{rows if name in ('accuracy', 'reward') else ''}"
        if found.changes:
            yield "", f"Other validations are not comparable: the {' and the '.join(found.changes)} changed."
    if best := run["best"]:
        yield "Best", f"{best['metric']} {best['value']:.4g} at step {best['step']}"
        if best["step"] in run["checkpoints"]:
            yield "", f"pawl export {shlex.quote(run['run_dir'])} best-model --step {best['step']}"
        elif not best["step"]:
            yield "", "That is the starting model, which no step has beaten."
    yield "Checkpoints", ", ".join(f"step {step}" for step in run["checkpoints"]) or "none"
    yield "Can fork at", as_ranges(run["fork_steps"])
    for key, source in run["source_runs"].items():
        label, use = ("Started from", "") if key == "model.name" else ("Also uses", f", as {key}")
        yield label, f"{source['run_dir']} at step {source['step']} (run {source['run_id']}){use}"
    if run["parent"]:
        yield "Forked from", f"{run['parent']['run_dir']} at step {run['parent']['step']}"
    yield from ((key.title(), run[key]) for key in ("model", "adapter") if run[key])


def _diagnosis_fields(diagnoses: list[dict[str, Any]]) -> Iterator[tuple[str, str]]:
    from pawl.components.metrics.diagnosis import Diagnosis

    shown = []
    for found in (Diagnosis(**stored) for stored in diagnoses):
        yield from _wrapped("Warning", shortened(f"{found.title}: {found.message}", 800))
        if found.sample and found.sample not in shown:
            shown.append(found.sample)
            yield from _wrapped("", found.example)


def _wrapped(label: str, text: str) -> Iterator[tuple[str, str]]:
    """Yield a field of prose, which a terminal gets in lines that fit it."""
    width = max(shutil.get_terminal_size().columns - _LABEL_WIDTH, 20)
    for index, line in enumerate(textwrap.wrap(text, width, break_on_hyphens=False) if sys.stdout.isatty() else [text]):
        yield "" if index else label, line
