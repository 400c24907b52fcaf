"""`pawl status` on several runs: the settings in which they differ, and how each did."""

import os
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.runs.comparison import differing_settings, find_runs, run_labels
from pawl.components.runs.sweeps.record import SweepRecord, SweptRun
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.commands.status import status


def compare(paths: Iterable[str | os.PathLike[str]]) -> dict[str, Any]:
    """Describe these runs, and those within these folders.

    `differing` lists the keys that tell them apart. `runs` has each one's `status`, with its `name` and its `settings`
    for those keys. A `state` can here also be damaged, or in a sweep waiting or dropped.
    """
    directories = find_runs(paths, with_waiting=True)
    differing = differing_settings(directories)

    @cache
    def swept_in(folder: Path) -> dict[str, SweptRun]:
        return SweepRecord(folder).runs

    runs: list[dict[str, Any]] = []
    for index, (directory, label) in enumerate(zip(directories, run_labels(directories), strict=True)):
        swept = swept_in(directory.path.parent).get(directory.path.name)
        stored = {key: values[index] for key, values in differing.items() if directory.recipe_file.exists()}
        runs.append(_status(directory, swept) | {"name": label, "settings": (swept.values if swept else {}) | stored})
    # A run that has not begun has no recipe to compare, but its sweep knows its values.
    unbegun = (run for run, directory in zip(runs, directories, strict=True) if not directory.recipe_file.exists())
    keys = list(dict.fromkeys([*differing, *(key for run in unbegun for key in run["settings"])]))
    for run in runs:
        run["settings"] = {key: run["settings"].get(key) for key in keys}
    return {"differing": keys, "runs": runs}


def _status(directory: RunDirectory, swept: SweptRun | None) -> dict[str, Any]:
    blank = {"run_dir": str(directory.path), "step": 0, "total_steps": None, "metrics": {}, "validation": []}
    if swept and not directory.lineage_file.exists():
        return blank | {"state": "failed" if swept.error else "waiting", "error": swept.error}
    try:
        run = status(directory.path)
    except InputError as error:
        return blank | {"state": "damaged", "error": str(error)}
    if swept and run["state"] == "stopped" and swept.dropped_at and run["step"] <= swept.dropped_at:
        return run | {"state": "dropped"}
    if swept and run["state"] == "stopped" and swept.error:
        return run | {"state": "failed", "error": swept.error}
    return run
