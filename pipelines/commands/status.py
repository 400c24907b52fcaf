"""`pawl status`: read a run's state and progress from its directory."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from pawl.components.metrics.sample_scores import MEASURES, SampleScore, floor_rewards, row_scores, with_display_names
from pawl.components.records import Row
from pawl.components.runs.diagnosing import Diagnoser
from pawl.components.runs.forks import forkable_steps
from pawl.components.runs.validations import Validations
from pawl.components.storage.formats import encode_best, encode_parent, encode_source_run
from pawl.components.storage.run_directory import RunDirectory


def status(run_dir: str | os.PathLike[str], *others: str | os.PathLike[str]) -> dict[str, Any]:
    """Return a run's progress, read from its directory alone. `state` is running, finished, failed or stopped.

    For several runs, or a folder of runs, return the keys that are `differing` and each of the `runs`.
    """
    if others or not RunDirectory(Path(run_dir)).lineage_file.is_file():
        from pawl.pipelines.commands.compare import compare

        return compare([run_dir, *others])
    directory = RunDirectory.existing(Path(run_dir))
    is_running = directory.is_in_use()  # Ask first, so that a run which ends meanwhile is not taken for stopped.
    stored, lines, parent = directory.read_state(), directory.metrics.read(), directory.read_lineage().parent
    is_finished, model, adapter = directory.is_finished(), directory.model_folder, directory.adapter_folder
    idle_state = "finished" if is_finished else "failed" if stored.error else "stopped"
    return {
        "run_dir": str(directory.path),
        "state": "running" if is_running else idle_state,
        "step": lines[-1]["step"] if lines else 0,
        "total_steps": stored.total_steps,
        "error": stored.error,
        "stop_reason": stored.stop_reason if is_finished else None,
        "best": stored.best and encode_best(stored.best),
        "metrics": lines[-1] if lines else {},
        "validation": _validation_points(directory, lines),
        "diagnoses": [asdict(found) for found in Diagnoser(directory).diagnose(lines)],
        "checkpoints": directory.checkpoints.complete(),
        "fork_steps": forkable_steps(directory),
        "parent": parent and encode_parent(parent),
        "source_runs": {key: encode_source_run(x) for key, x in directory.read_lineage().source_runs.items()},
        "model": str(model) if is_finished and model.is_dir() else None,
        "adapter": str(adapter) if is_finished and adapter.is_dir() else None,
    }


def run_result(directory: RunDirectory) -> dict[str, Any]:
    """Return what `train` and `fork` return: the run's `status`, and as `history` the rows of `metrics.jsonl`."""
    return status(directory.path) | {"history": directory.metrics.read()}


def _validation_points(directory: RunDirectory, lines: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each validation's metrics. Only points with the same `series` measure the same thing."""
    validated = [line for line in lines if "validation/samples" in line]
    series = Validations(directory).series([line["step"] for line in validated])
    numbers = {step: number for number, steps in enumerate(series) for step in steps}
    return [
        {
            "step": line["step"],
            "series": numbers[line["step"]],
            **{name: line.get(f"validation/{name}") for name in ("accuracy", "loss")},
            "reward": with_display_names(line).get("validation/reward"),
            "is_accuracy": "validation/accuracy" in with_display_names(line),
            **({"teacher_gap": line["validation/teacher_gap"]} if "validation/teacher_gap" in line else {}),
        }
        for line in validated
    ]


@dataclass(frozen=True)
class Trend:
    """The latest validation, preceded by the first one that can be compared with it, if there is one."""

    steps: list[int]
    metrics: dict[str, list[float]]  # For each metric, a value for each step.
    rows: tuple[int, int] | None = None  # If some rows are left out: how many count, and how many there are.
    changes: Sequence[str] = ()  # Why the run's other validations cannot be compared with these.


def trend(run: dict[str, Any]) -> Trend | None:
    """Compare a run's first and last validations on the rows that were graded in both. `run` is a `status` result."""
    if not run["validation"]:
        return None
    validations, last = Validations(RunDirectory(Path(run["run_dir"]))), run["validation"][-1]
    alike = [point for point in run["validation"] if point["series"] == last["series"]]
    others = {point["series"]: point["step"] for point in run["validation"] if point not in alike}
    changes = list(dict.fromkeys(x for step in others.values() for x in validations.changes(step, last["step"])))
    ends = [alike[0], last] if len(alike) > 1 else [last]
    names = ["accuracy"] if all(point["is_accuracy"] for point in alike) else []
    names += ["reward", "teacher_gap", "loss"]
    metrics = {x: [point[x] for point in ends] for x in names if all(point.get(x) is not None for point in ends)}
    samples = floor_rewards(*([SampleScore.of_row(row) for row in validations.rows(point["step"])] for point in ends))
    rows = None
    if "reward" in metrics and all(samples):
        for name in metrics.keys() & MEASURES.keys():
            scores = [row_scores(some, MEASURES[name]) for some in samples]
            shared = scores[0].keys() & scores[-1].keys()
            metrics[name] = [fmean(some[row] for row in shared) for some in scores] if shared else []
            if name == "reward" and len(shared) < (total := len({sample.row_key for sample in samples[-1]})):
                rows = len(shared), total
    if metrics.get("accuracy") == metrics.get("reward"):
        metrics.pop("reward", None)
    return Trend([point["step"] for point in ends], {name: x for name, x in metrics.items() if x}, rows, changes)


def before_and_after(run: dict[str, Any]) -> tuple[Row, Row] | None:
    """Return the samples, at the two steps of the run's `trend`, of the graded row whose reward rose most."""
    steps = found.steps if (found := trend(run)) else []
    if len(steps) < 2 or steps[-1] != run["step"] or run["validation"][-1]["reward"] is None:
        return None
    validations = Validations(RunDirectory(Path(run["run_dir"])))
    graded = ([row for row in validations.rows(step) if not (row["error"] or row.get("left_out"))] for step in steps)
    before, after = ({(row["source"], row["row"]): row for row in rows} for rows in graded)
    pairs = [(row, after[key]) for key, row in before.items() if key in after]
    return max(pairs, key=lambda pair: pair[1]["reward"] - pair[0]["reward"], default=None)
