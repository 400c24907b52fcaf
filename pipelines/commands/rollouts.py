"""`pawl rollouts`: a run's samples, each with the dataset row that it was sampled for."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path

from pawl.components.errors import InputError
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.records import Row
from pawl.components.runs.stored_rollouts import StepRollouts, Steps, StoredRollouts
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.environment import prepare_environment
from pawl.infra.remote.dvc_data import read_repository


def rollouts(
    run: str | os.PathLike[str], *overrides: Override, steps: Steps = None, held_out: bool = False, tokens: bool = False
) -> Iterator[Row]:
    """Iterate over a run's samples, with each column of a sample's row as `row.NAME`. One step is in memory at a time.

    `run` is a run directory or one of its files of rollouts. `steps` is a step, a range or a list of them, `held_out`
    chooses the validation's samples, and `tokens` keeps `token_ids`. `overrides` say where a dataset has moved.
    """
    selection, texts = find_samples(run, steps, held_out), override_texts(overrides)
    if selection is None:
        raise InputError(f"{run} is neither a run directory nor one of its files of rollouts")
    if others := [text for text in texts if not text.startswith("data.")]:
        raise InputError(f"{others[0]}: only keys of data may be given, to say where a dataset has moved")
    return (line for step in selection.read(texts) for line in step.joined(tokens))


@dataclass(frozen=True)
class Selection:
    """Some of a run's files of rollouts."""

    directory: RunDirectory
    steps: Steps
    held_out: bool

    def read(self, moved: tuple[str, ...]) -> Iterator[StepRollouts]:
        """Iterate over the files. The first is read at once, so that changed data is refused by this call."""
        prepare_environment()
        files = StoredRollouts(self.directory, self.held_out, moved, read_repository).read(self.steps)
        return chain(list(islice(files, 1)), files)


def find_samples(name: object, steps: Steps, held_out: bool) -> Selection | None:
    """Return the samples that a path names: a run, its `rollouts/` or `validation/`, or a file in those. Else None."""
    if not isinstance(name, str | os.PathLike):
        return None
    path = Path(os.path.normpath(Path(name).absolute()))
    runs = map(RunDirectory, (path, *path.parents[:2]))
    for run in (run for run in runs if os.path.isfile(run.lineage_file)):  # noqa: PTH113 (any text)
        if run.path == path:
            return Selection(run, steps, held_out)
        for is_held_out in (False, True):
            number = path.stem.removeprefix("step-")
            is_file = number.isdecimal() and path == run.rollouts_file(int(number), is_held_out)
            if not is_file and path != run.rollouts_file(0, is_held_out).parent:
                continue
            if (held_out and not is_held_out) or (is_file and steps is not None):
                raise InputError(f"{name} already says which samples to read. To choose others, name {run.path}.")
            return Selection(run, int(number) if is_file else steps, is_held_out)
    return None
