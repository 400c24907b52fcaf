"""`sweep.json`, which lists a sweep's runs, and the names of their folders."""

import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from pawl.components.core import files
from pawl.components.errors import InputError
from pawl.components.storage.outputs import OutputFile

_FILE = "sweep.json"
_VAGUE_NAMES = ("type", "name", "function", "weight", "every", "model", "train", "validation")
_LONGEST_VALUE, _LONGEST_NAME = 40, 120


@dataclass(frozen=True)
class SweptRun:
    """One run of a sweep. The names of these fields are stored."""

    name: str  # Its folder's.
    values: dict[str, str]  # Those of the swept keys.
    recipe: str  # A hash of its whole recipe.
    dropped_at: int | None = None  # The step after which the sweep gave it up.
    error: str | None = None  # Why the sweep's latest try failed.


class SweepRecord:
    """The runs of the sweep in a folder, by name and in the order in which they were added."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._file = OutputFile(folder / _FILE, "--run-dir", lambda path: _read(path) is not None)
        self.runs = {run.name: run for run in _read(self._file.path) or ()}

    def check(self) -> None:
        self._file.check()

    def admit(self, wanted: Sequence[tuple[dict[str, str], str]]) -> list[str]:
        """Return the folder's name for each pair of swept values and recipe hash, and list the new ones.

        A run that is listed keeps its folder, even if its values are now spelt otherwise or more keys are swept.
        """
        by_recipe = {run.recipe: name for name, run in self.runs.items()}
        names = [by_recipe.get(recipe, "") for _, recipe in wanted]
        for index, (values, recipe) in enumerate(wanted):
            earlier = (name for name, run in self.runs.items() if run.values == values and name not in names)
            name = names[index] = names[index] or next(earlier, "") or self._unused_name(values)
            self.runs[name] = replace(
                self.runs.get(name) or SweptRun(name, values, recipe), values=values, recipe=recipe
            )
        return names

    def note(self, name: str, dropped_at: int | None = None, error: str | None = None) -> None:
        """Store what has become of a run."""
        if (changed := replace(self.runs[name], dropped_at=dropped_at, error=error)) != self.runs[name]:
            self.runs[name] = changed
            self.write()

    def write(self) -> None:
        self._file.write(files.record_text({"sweep": [asdict(run) for run in self.runs.values()]}, indent=1).encode())

    def _unused_name(self, values: Mapping[str, str]) -> str:
        name, taken = folder_name(values), {name.casefold() for name in self.runs}
        candidates = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(2)))
        return next(candidate for candidate in candidates if candidate.casefold() not in taken)


def _read(path: Path) -> list[SweptRun] | None:
    """Return the runs that a file lists, or None if it is not a sweep's record."""
    try:
        runs = [SweptRun(**run) for run in (files.read_record(path) or {})["sweep"]]
    except (InputError, OSError, KeyError, TypeError):
        return None
    return runs if all(re.fullmatch(r"\w[\w.+-]*", str(run.name)) for run in runs) else None


def short_keys(keys: Sequence[str]) -> dict[str, str]:
    """Return for each dotted key its shortest ending that is telling, and that no other of these keys has."""

    def shortest(key: str) -> str:
        parts = key.split(".")
        endings = (".".join(parts[start:]) for start in reversed(range(len(parts))))
        telling = (x for x in endings if x not in _VAGUE_NAMES and not x[:1].isdecimal())
        return next((x for x in telling if sum(f".{other}".endswith(f".{x}") for other in keys) == 1), key)

    return {key: shortest(key) for key in keys}


def folder_name(values: Mapping[str, str]) -> str:
    """Return a name such as `lr-1e-6_seed-0`, which needs no quotes in a shell or an override."""

    def plain(text: str) -> str:
        return re.sub(r"[^A-Za-z0-9_.+-]+", "-", text).strip(".")

    def ending(value: str) -> str:
        name = plain(value.rstrip("/").rpartition("/")[2].strip("[]{}"))
        return name[-_LONGEST_VALUE:] if ":" in value else name[:_LONGEST_VALUE]

    short = short_keys(list(values))
    name = "_".join(f"{plain(short[key])}-{ending(value)}" for key, value in values.items())
    return name[:_LONGEST_NAME].lstrip(".+-") or "run"
