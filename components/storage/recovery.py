"""Finding the newest sound state in a run directory. What is damaged, or came after damage, is set aside."""

import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pawl.components.errors import InputError
from pawl.components.handles import Progress
from pawl.components.storage import files
from pawl.components.storage.journal import AHEAD
from pawl.components.storage.run_directory import RunDirectory


@dataclass(frozen=True)
class SoundState:
    checkpoint: Progress  # Step 0 is the base model.
    trained: Progress  # Where the journal leads from there.


def repair(directory: RunDirectory, tell: Callable[[str], None]) -> SoundState:
    """Only while no worker is writing. It checks every file that going on would read."""
    directory.metrics.drop_torn_line()
    directory.checksums.drop_torn_line()
    directory.checkpoints.remove_unfinished()
    aside = _Aside(directory)
    finished = max(directory.metrics.last_step(), 0)

    def check_journal(steps: list[int]) -> None:
        for step in steps:
            faults = list(directory.image_faults(step))
            for path, _ in faults:  # First, so that what was made from them is found too.
                aside.move(path)
            faults += directory.journal.faults(step)
            if faults:
                part = "what was sampled ahead" if step == AHEAD else f"step {step}"
                tell(f"The journal of {part} is damaged: {faults[0][1]}.")
            for path, _ in faults:
                aside.move(path)

    check_journal([*(step for step in directory.journal.steps() if step > finished), AHEAD])
    checkpoint = directory.checkpoints.progress(_newest_sound_checkpoint(directory, finished, aside, tell))
    check_journal([step for step in directory.journal.steps() if checkpoint.step < step <= finished])

    trained = checkpoint
    while record := directory.journal.trained(trained.step + 1):
        trained = record.trained.progress
    if directory.last_trained_step() > trained.step:
        if max(directory.checkpoints.steps(), default=0) > trained.step:
            raise InputError(f"{directory.metrics.path} has lost the lines after step {finished}. Restore it to go on.")
        if trained.step < (parent := directory.lineage().get("parent", {"step": 0}))["step"]:
            raise InputError(
                f"The first {parent['step']} steps of this fork are its parent's, and their files are damaged or gone. "
                "A fork cannot train them again: make a new one."
            )
        tell(f"The newest sound state is step {trained.step}, so the steps after it are done again.")
        _rewind(directory, trained.step, aside)
    if aside.folder.exists():
        tell(f"What cannot be used is in {aside.folder}, which you may delete.")
    return SoundState(checkpoint, trained)


class _Aside:
    def __init__(self, directory: RunDirectory) -> None:
        self._root = directory.path
        self.folder = directory.damaged_folder / str(time.time_ns())

    def place(self, path: Path) -> Path:
        target = self.folder / path.relative_to(self._root)
        target.parent.mkdir(parents=True, exist_ok=True)
        return target

    def move(self, path: Path) -> None:
        if path.exists():
            path.rename(self.place(path))


def _newest_sound_checkpoint(directory: RunDirectory, finished: int, aside: _Aside, tell: Callable[[str], None]) -> int:
    for step in reversed([step for step in directory.checkpoints.steps() if step <= finished + 1]):
        fault = directory.checkpoints.fault(step)
        if fault is None and step > finished and not directory.journal.trained(step):
            fault = "its step has yet to be reported, and the journal no longer has it"
        if fault is None:
            return step
        tell(f"The checkpoint of step {step} cannot be used: {fault}.")
        aside.move(directory.checkpoints.path(step))
    return 0


def _rewind(directory: RunDirectory, step: int, aside: _Aside) -> None:
    """Later samples came from weights that are lost. The next step's did not, and stay."""
    journal = directory.journal
    directory.update_state(finished=None)
    for held_out in (False, True):
        later = [path for number, path in directory.rollouts_files(held_out).items() if number > step]
        directory.checksums.forget(later)
        for path in later:
            aside.move(path)
    aside.move(journal.step_folder(AHEAD))
    for number in reversed([number for number in journal.steps() if number > step]):
        kept = journal.entries_before(number, "train") if number == step + 1 else []
        for entry in set(journal.entries(number)) - set(kept):
            aside.move(journal.folder / entry)
        aside.move(journal.trained_file(number))
    # Last, because its extra lines are what would bring a rewind that was cut short back here.
    if directory.metrics.path.exists():
        shutil.copy(directory.metrics.path, aside.place(directory.metrics.path))
        files.write_lines(directory.metrics.path, directory.metrics.through(step))
