"""Gathers from a run directory what `diagnose_run` judges: comparable metrics, and a bounded number of samples."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any

from pawl.components.errors import InputError
from pawl.components.metrics.curves import Line
from pawl.components.metrics.diagnosis import Diagnosis, diagnose_run
from pawl.components.metrics.sample_signs import StepSamples
from pawl.components.records import Row
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.runs.validations import Validations
from pawl.components.storage.run_directory import RunDirectory

_MOST_SAMPLES, _MOST_BYTES = 256, 4 << 20  # Of each file.


class Diagnoser:
    """Diagnoses one run. It reads the start of at most four files of samples, however long the run is."""

    def __init__(self, directory: RunDirectory) -> None:
        self._directory, self._correct_names, self._expected = directory, set[str](), set[str]()
        with suppress(InputError):  # A damaged recipe is no reason to hide the rest.
            stored = stored_recipe(directory)
            self._correct_names = set(_correct_names(stored))
            self._expected = set(stored.get("health", {}).get("expected", ()))

    def diagnose(self, lines: Sequence[Line]) -> list[Diagnosis]:
        """Judge the run at the last of these lines of its metrics. Figures under an earlier reward are left out."""
        if not lines:
            return []
        validations = Validations(self._directory)
        since = validations.training_reward(lines[-1]["step"])
        validated = [line["step"] for line in lines if "validation/samples" in line]
        alike = [step for step in validated if not validations.changes(step, validated[-1])]
        unlike = set(validated) - set(alike)
        comparable = [
            {name: x for name, x in line.items() if not name.startswith("validation/")}
            if line["step"] in unlike
            else line
            for line in lines
            if line["step"] >= since or since == 1
        ]
        trained = [step for step in self._directory.rollouts_files() if since <= step <= lines[-1]["step"]]
        training, held_out = self._ends(trained, held_out=False), self._ends(alike, held_out=True)
        return diagnose_run(comparable, training, held_out, self._correct_names, self._expected)

    def _ends(self, steps: Sequence[int], held_out: bool) -> list[StepSamples]:
        return [StepSamples(step, self._first_rows(step, held_out)) for step in sorted({*steps[:1], *steps[-1:]})]

    def _first_rows(self, step: int, held_out: bool) -> list[Row]:
        try:
            with self._directory.rollouts_file(step, held_out).open("rb") as file:
                return [json.loads(line) for line in islice(file.readlines(_MOST_BYTES), _MOST_SAMPLES)]
        except (FileNotFoundError, ValueError):  # It was pruned, or is damaged, which `pawl verify` reports.
            return []


def _correct_names(stored: Any) -> Iterator[str]:
    """Yield the `correct` key of each environment in a stored recipe."""
    if isinstance(stored, dict) and isinstance(stored.get("correct"), str):
        yield stored["correct"]
    for item in stored.values() if isinstance(stored, dict) else stored if isinstance(stored, list) else ():
        yield from _correct_names(item)
