"""Snapshots: model folders that hold a run's weights at one step, and never change.

A recipe that names a run or a checkpoint reads a snapshot, since the run itself may go on, replace its `model/` and
prune its checkpoints. The snapshot is pinned like a Hub commit, so the new run keeps it whenever it continues.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from pawl.components.core import files, locks
from pawl.components.core.home import private_folder
from pawl.components.core.pins import current_pins, pin_commit, pin_name
from pawl.components.errors import InputError, PawlError
from pawl.components.storage.formats import decode_source_run, encode_source_run
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_paths import find_run
from pawl.components.storage.run_records import SourceRun

SOURCE_FILE = ".source.json"  # Says which run and step a snapshot holds.


def find_snapshot(name: str, key: str) -> Path | None:
    """Return the snapshot that a model's name stands for, making it if need be, or None if the name is not a run's."""
    if (pin := current_pins().commits.get(pin_name(f"run/{name}", None))) and Path(pin).is_dir():
        return Path(pin)
    if not (found := _find_run(name)):
        return None
    directory, step = found
    if pin:  # The run may still be able to give the same weights.
        step = int(Path(pin).name.split("-")[1])
    try:
        snapshot = _snapshot(directory, _final_step(directory) if step is None else step)
    except InputError as error:
        raise InputError(error.message, key=key, hint=error.hint) from None
    if pin and snapshot.name != Path(pin).name:
        hint = "Put them back, or choose another --run-dir."
        raise InputError(f"this run began with the weights in {pin}, and {name} now has others", key=key, hint=hint)
    pin_commit(f"run/{name}", None, str(snapshot))
    return snapshot


def has_moved_on(name: str, snapshot: Path) -> bool:
    """Return whether a new run would get other weights than this snapshot's by this name."""
    if not (found := _find_run(name)) or found[1] is not None:
        return False
    directory, finished = found[0], found[0].read_state().finished
    return not (finished and directory.is_finished() and _label(directory, finished.step) == snapshot.name)


def read_source(folder: Path) -> SourceRun | None:
    stored = files.read_record(folder / SOURCE_FILE)
    return decode_source_run(stored) if stored else None


def _find_run(name: str) -> tuple[RunDirectory, int | None] | None:
    """Links are followed now, since one such as a pipeline's may later lead to another run."""
    return find_run(Path(os.path.realpath(os.path.expanduser(name))))  # noqa: PTH111 (Path raises on "~text")


def _final_step(directory: RunDirectory) -> int:
    if directory.read_lineage().settings["mode"] != "train":
        raise InputError(f"{directory.path} only collected rollouts, so it has no model")
    if directory.is_finished() and (finished := directory.read_state().finished):
        return finished.step
    steps = directory.checkpoints.complete()
    other = f", or name a checkpoint, such as {directory.checkpoints.path(steps[-1])}" if steps else ""
    raise InputError(f"the run {directory.path} has not finished", hint=f"Finish it first{other}.")


def _label(directory: RunDirectory, step: int) -> str | None:
    """Return the name of a step's snapshot, which differs if the step is trained again with another result."""
    final = directory.read_lineage().final_model
    if final and final.step == step:
        return f"{files.step_name(step)}-{final.sha256[:12]}"
    if step not in directory.checkpoints.complete():
        return None
    listed = {name: file.sha256 for name, file in directory.checkpoints.manifest(step).files.items()}
    return f"{files.step_name(step)}-{files.digest_of(listed)[:12]}"


def _snapshot(directory: RunDirectory, step: int) -> Path:
    lineage, parent = directory.read_lineage(), directory.path / "snapshots"
    if (label := _label(directory, step)) is None:
        if kept := list(parent.glob(f"{files.step_name(step)}-*")):  # The checkpoint has been pruned since.
            return max(kept, key=lambda path: path.stat().st_mtime_ns)
        steps = ", ".join(map(str, directory.checkpoints.complete())) or "none"
        raise InputError(f"{directory.path} has no checkpoint of step {step}. It has: {steps}")
    if not (parent / label).is_dir() and not os.access(parent if parent.exists() else directory.path, os.W_OK):
        parent = private_folder("snapshots") / lineage.run_id
    if (parent / label).is_dir():
        return parent / label
    parent.mkdir(exist_ok=True)
    with locks.lock(parent / ".lock"):
        if not (parent / label).is_dir():
            with files.replacing_folder(parent / label) as draft:
                _fill(draft, directory, step)
                source = SourceRun(lineage.run_id, step, str(directory.path))
                files.write_record(draft / SOURCE_FILE, encode_source_run(source))
    return parent / label


def _fill(draft: Path, directory: RunDirectory, step: int) -> None:
    from pawl.components.models.files import model_digest  # That module imports this one.

    final, folder = directory.read_lineage().final_model, directory.model_folder
    if final and final.step == step and folder.is_dir() and not any(directory.checksums.find_errors(folder)):
        for path in files.files_in(folder):
            # Weights are linked and take no space. Small files are copied, since people edit those in place.
            copy = files.link_or_copy if path.suffix == ".safetensors" else shutil.copyfile
            (draft / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            copy(path, draft / path.relative_to(folder))
        if model_digest(draft) != final.sha256:
            raise PawlError(f"{folder} changed while it was being copied. Try again.")
    else:
        _export(directory, step, draft)


def _export(directory: RunDirectory, step: int, draft: Path) -> None:
    """Export a checkpoint in a process of its own, so that the caller gets neither its imports nor its memory."""
    output = (directory.path if draft.is_relative_to(directory.path) else draft.parent) / ".snapshot"
    shutil.rmtree(output, ignore_errors=True)  # `pawl export` writes nowhere among a run's own entries.
    command = [sys.executable, "-P", "-m", "pawl.cli", "export", str(directory.path), str(output), f"--step={step}"]
    result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
    if result.returncode:
        reason = result.stderr.strip().rpartition("pawl: ")[2][-1000:] or f"exit status {result.returncode}"
        raise (InputError if result.returncode == 2 else PawlError)(f"step {step} cannot be exported: {reason}")
    shutil.rmtree(output / "adapter", ignore_errors=True)
    output.replace(draft)
