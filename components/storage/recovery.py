"""Recovery of the newest intact state of a run directory. Damaged files, and what followed them, go to `damaged/`."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

from pawl.components.core import files
from pawl.components.core.handles import Progress
from pawl.components.errors import InputError
from pawl.components.storage.journal import AHEAD
from pawl.components.storage.run_directory import RunDirectory, SideFolder


@dataclass(frozen=True)
class RecoveredState:
    checkpoint: Progress  # The checkpoint to load. Step 0 is the base model.
    trained: Progress  # The position that replaying the journal from that checkpoint reaches.


def repair(directory: RunDirectory, notify: Callable[[str], None]) -> RecoveredState:
    """Check every file that continuing would read, and set aside what is damaged. No worker may be writing."""
    directory.metrics.drop_torn_line()
    directory.checksums.drop_torn_line()
    directory.checkpoints.remove_unfinished()
    aside = SideFolder(directory.path, directory.damaged_folder)
    finished = max(directory.metrics.last_step(), 0)

    def check_journal(steps: list[int]) -> None:
        for step in steps:
            errors = list(directory.image_errors(step))
            for path, _ in errors:  # Move these first, so that the entries computed from them are found too.
                aside.move(path)
            errors += directory.journal.find_errors(step)
            if errors:
                part = "what was sampled ahead" if step == AHEAD else f"step {step}"
                notify(f"The journal of {part} is damaged: {errors[0][1]}.")
            for path, _ in errors:
                aside.move(path)

    check_journal([*(step for step in directory.journal.steps() if step > finished), AHEAD])
    checkpoint = _newest_intact_checkpoint(directory, finished, aside, notify)
    check_journal([step for step in directory.journal.steps() if checkpoint.step < step <= finished])

    trained = checkpoint
    while record := directory.journal.trained(trained.step + 1):
        trained = record.trained.progress
    if directory.last_trained_step() > trained.step:
        if max(directory.checkpoints.steps(), default=0) > trained.step:
            raise InputError(f"{directory.metrics.path} has lost the lines after step {finished}. Restore it to go on.")
        if trained.step < (inherited := directory.read_lineage().inherited_steps):
            raise InputError(
                f"The first {inherited} steps of this fork are its parent's, and their files are damaged or gone.",
                hint="A fork cannot train them again: make a new one.",
            )
        notify(f"The newest sound state is step {trained.step}, so the steps after it are done again.")
        _rewind(directory, trained.step, aside)
    if aside.folder.exists():
        notify(f"The files that cannot be used are in {aside.folder}, which you may delete.")
    return RecoveredState(checkpoint, trained)


def _newest_intact_checkpoint(
    directory: RunDirectory, finished: int, aside: SideFolder, notify: Callable[[str], None]
) -> Progress:
    for step in reversed([step for step in directory.checkpoints.steps() if step <= finished + 1]):
        error = directory.checkpoints.find_error(step)
        if error is None and step > finished and not directory.journal.trained(step):
            error = "its step has yet to be reported, and the journal no longer has it"
        if error is None:
            return directory.checkpoints.manifest(step).progress
        notify(f"The checkpoint of step {step} cannot be used: {error}.")
        aside.move(directory.checkpoints.path(step))
    return Progress()


def _rewind(directory: RunDirectory, step: int, aside: SideFolder) -> None:
    """Take the run back to `step`. Only the next step's samples stay: later ones came from weights now lost."""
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
    # This comes last, because the extra lines are what makes the next start finish an interrupted rewind.
    if directory.metrics.path.exists():
        shutil.copy(directory.metrics.path, aside.target_of(directory.metrics.path))
        files.write_lines(directory.metrics.path, directory.metrics.through(step))
