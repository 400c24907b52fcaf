"""Finding the runs in a folder, and the settings in which several runs differ."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.recipe.keys import without_secret_options
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.runs.sweeps.record import SweepRecord
from pawl.components.secrets import masked
from pawl.components.storage.run_directory import RunDirectory

_DEPTH = 3  # How many levels of folders are searched.
# The inputs whose content may differ under one name, and the keys that name them.
_CONTENTS = {"model": "model.", "training data": "data.", "reward code": "environment."}


def find_runs(paths: Iterable[str | os.PathLike[str]], with_waiting: bool = False) -> list[RunDirectory]:
    """Return each of these runs, and the runs within each other folder, once. A sweep's are in the sweep's order.

    `with_waiting` adds the runs that a sweep has yet to start, which have no files.
    """
    found: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not (runs := list(_runs_in(path, _DEPTH, with_waiting))):
            raise InputError(f"{path} is not a run directory: it has no lineage.json, and no runs within it")
        for run in runs:
            found.setdefault(run.resolve(), run)
    return [RunDirectory(Path(os.path.normpath(path.absolute()))) for path in found.values()]


def _runs_in(folder: Path, depth: int, with_waiting: bool) -> Iterator[Path]:
    if _is_run(folder):
        yield folder
    elif depth and os.access(folder, os.R_OK | os.X_OK) and folder.is_dir():
        swept = SweepRecord(folder).runs
        others = (path.name for path in folder.iterdir() if not path.name.startswith(".") and path.name not in swept)
        # Runs come before folders, so that a link such as a pipeline's stage names the run that it leads to.
        ordered = sorted(others, key=lambda x: (not _is_run(folder / x), _natural_order(x)))
        for name in (*swept, *ordered):
            is_waiting = with_waiting and name in swept and not _is_run(folder / name)
            yield from [folder / name] if is_waiting else _runs_in(folder / name, depth - 1, with_waiting)


def _is_run(folder: Path) -> bool:
    return os.access(folder, os.X_OK) and RunDirectory(folder).lineage_file.is_file()


def _natural_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]


def run_labels(directories: Sequence[RunDirectory]) -> list[str]:
    """Return each run's path from the folder that holds them all."""
    common = os.path.commonpath([directory.path.parent for directory in directories])
    return [str(directory.path.relative_to(common)) for directory in directories]


def differing_settings(directories: Sequence[RunDirectory]) -> dict[str, list[Any]]:
    """Return each dotted key whose value differs among the runs that have it, with every run's value or None.

    A model, data or reward that has one name but other content is listed by the start of its hash.
    """
    settings = [_settings_of(directory) for directory in directories]
    sections = {key[: dot.start()] for run in settings for key in run for dot in re.finditer(r"\.", key)}
    keys = list(dict.fromkeys(key for run in settings for key in run))
    for key in sections.intersection(keys):  # A section or a list that some of the runs do not have.
        for run in settings:
            if inner := {x.removeprefix(f"{key}."): value for x, value in run.items() if x.startswith(f"{key}.")}:
                run[key] = inner.get("name") or inner.get("0.name") or "on"
    differing = [key for key in keys if _differ([run[key] for run in settings if key in run])]
    explained = [name for name, prefix in _CONTENTS.items() if any(key.startswith(prefix) for key in differing)]
    shown = (key for key in differing if key not in explained)
    return {key: [without_secret_options(key, run.get(key)) for run in settings] for key in shown}


def _differ(values: Sequence[Any]) -> bool:
    return any(value != values[0] for value in values)


def _settings_of(directory: RunDirectory) -> dict[str, Any]:
    """Return a run's settings and the hashes of its inputs, or nothing if its files are absent or damaged."""
    try:
        recipe, lineage = stored_recipe(directory), directory.read_lineage()
    except InputError:
        return {}
    hashes = lineage.hashes | {"reward code": lineage.rewards[-1].sha256 if lineage.rewards else None}
    return dict(_leaves(recipe, "")) | {name: digest[:8] for name in _CONTENTS if (digest := hashes.get(name))}


def _leaves(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    has_sections = isinstance(value, list) and any(isinstance(item, dict) for item in value)
    if value and (has_sections or isinstance(value, dict)):
        for name, item in enumerate(value) if has_sections else value.items():
            yield from _leaves(item, f"{key}.{name}".lstrip("."))
    else:
        yield key, _without_secrets(value)


def _without_secrets(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_secrets(item) for item in value]
    return masked(value) if isinstance(value, str) else value
