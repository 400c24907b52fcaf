"""The command that writes a page about runs, and the page that each finished run gets."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from typing import Any

from pawl.components.config.section import flatten
from pawl.components.core.handles import Listener
from pawl.components.errors import InputError, brief
from pawl.components.metrics.diagnosis import Diagnosis
from pawl.components.recipe.keys import without_secret_options
from pawl.components.report.messages import as_text, clipped
from pawl.components.report.page import PAGE_NAME, is_report, render
from pawl.components.report.run_figures import Limits, run_figures
from pawl.components.runs.comparison import differing_settings, find_runs, run_labels
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.secrets import masked
from pawl.components.storage.outputs import OutputFile
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.commands.status import status, trend

MOST_RUNS = 200
_LONGEST_SETTING = 4000


def report(
    *runs: str | os.PathLike[str],
    output: str | os.PathLike[str] = PAGE_NAME,
    solved: str | float | None = None,
    match: str | None = None,
) -> Path:
    """Write one self-contained HTML page about these runs, or folders of runs, and return its path.

    `solved` says which samples pass: a reward that they must reach, or the name of a component that must be above 0.
    With `match`, the browser holds only groups in which that text occurs.
    """
    if not runs:
        raise InputError("Name a run directory, or a folder of runs.")
    if solved == "" or (isinstance(solved, float) and not math.isfinite(solved)):
        raise InputError("must be a finite reward or the name of a component", key="--solved")
    directories = find_runs(runs)
    if len(directories) > MOST_RUNS:
        raise InputError(f"A page holds at most {MOST_RUNS} runs, and these are {len(directories)}.")
    target = OutputFile(Path(output).absolute(), "--output", is_report)
    target.check()
    target.write(_page(directories, solved, match or None))
    return target.path


def leave_report(directory: RunDirectory, listener: Listener) -> None:
    """Write a finished run's page into its directory, from which the trackers take it. A failure is only a note."""
    try:
        target = OutputFile(directory.path / PAGE_NAME, "the run's page", is_report)
        target.check()
        target.write(_page([directory], state="finished"))  # The caller still holds the run's lock.
    except Exception as error:
        listener(f"The run is finished, but its page was not written. `pawl report` writes one. {brief(error)}")


def _page(
    directories: Sequence[RunDirectory], solved: str | float | None = None, match: str | None = None, state: str = ""
) -> bytes:
    limits, runs, settings, unreadable = Limits().shared_by(len(directories)), {}, [], list[str]()
    for directory, label in zip(directories, run_labels(directories), strict=True):
        try:
            progress, recipe = _progress(directory, state), stored_recipe(directory)
        except InputError as error:  # One damaged run must not hide the rest of a sweep.
            if len(unreadable) + 1 == len(directories):
                raise
            unreadable.append(f"{label} is left out. {error}")
            continue
        runs[directory] = {"name": label} | progress | run_figures(directory, limits, solved, match)
        settings.append(flatten(recipe))
    shared = {key: x for key, x in settings[0].items() if all(key in own and own[key] == x for own in settings)}
    differing = differing_settings(list(runs))
    return render(
        {
            "written": datetime.now().astimezone().strftime("%Y-%m-%d %H:%M %Z"),
            "match": match,
            "runs": list(runs.values()),
            "unreadable": unreadable,
            "differing": [[key, [_setting(key, x) for x in values]] for key, values in differing.items()],
            "shared": [[key, _setting(key, value)] for key, value in shared.items()],
        }
    )


def _progress(directory: RunDirectory, state: str) -> dict[str, Any]:
    run, held_out = status(directory.path), None
    with suppress(InputError):  # The page says elsewhere that a validation file has damaged lines.
        held_out = trend(run)
    points = run["validation"]
    return {name: run[name] for name in ("step", "total_steps", "stop_reason")} | {
        "state": state or run["state"],
        "error": run["error"] if run["state"] == "failed" else None,
        "trend": held_out and asdict(held_out),
        "findings": [asdict(x) | {"title": x.title} for x in (Diagnosis(**found) for found in run["diagnoses"])],
        "validation_changes": [b["step"] for a, b in pairwise(points) if a["series"] != b["series"]],
    }


def _setting(key: str, value: Any) -> Any:
    return None if value is None else clipped(masked(as_text(without_secret_options(key, value))), _LONGEST_SETTING)
