"""Writing to paths that the user chose, without replacing anything that Pawl did not write.

Every such write goes through `OutputFile` or `OutputFolder`. A command calls `check` before its work, so that a bad
path costs no time. The write checks again, since the path may have changed in the meantime.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pawl.components.core.files import sync
from pawl.components.errors import InputError

# The names that a run uses in its directory. Any other name there belongs to the user.
RUN_ENTRIES = frozenset(
    {
        *("recipe.yaml", "lineage.json", "state.json", "metrics.jsonl", "checksums.jsonl"),
        *("journal", "checkpoints", "rollouts", "validation", "curriculum", "images", "model", "adapter"),
        *("damaged", "kept", "inputs", "registered", "snapshots", "tensorboard", "wandb"),
        *(".lock", ".shipped", ".mirroring", ".restoring", ".removed"),
    }
)
_METRIC_SECTIONS = ("validation/", "against/", "difference/")


@dataclass(frozen=True)
class OutputFile:
    """A file that a command writes. `option` is the name under which the user gave the path."""

    path: Path
    option: str
    is_earlier_output: Callable[[Path], bool] = lambda path: False  # Recognises the only files that it may replace.
    inputs: Sequence[str | os.PathLike[str]] = ()  # The files that the command reads, and so never replaces.

    def check(self) -> None:
        """Raise `InputError` unless the path is unused, an empty file, or an earlier output of the same kind."""
        path = self.path
        _require_writable(path, self.option)
        if not path.exists():
            return
        if not path.is_file():
            raise InputError(f"{path} is not a plain file to write to.", key=self.option)
        if any(os.path.exists(name) and path.samefile(name) for name in self.inputs):  # noqa: PTH110 (any text)
            raise InputError(f"{path} is an input of this command.", key=self.option, hint="Choose another file.")
        if path.stat().st_size and not self.is_earlier_output(path):
            raise InputError(f"{path} exists already, and is not this command's earlier output.", key=self.option)

    def write(self, content: bytes) -> None:
        """Write the file whole or not at all. A symbolic link stays, and its target is written."""
        self.check()
        target = self.path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        draft = _draft_in(target.parent)
        try:
            draft.write_bytes(content)
            sync(draft)
            self.check()
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        sync(target.parent)


@dataclass(frozen=True)
class OutputFolder:
    """A folder that a command fills. `option` is the name under which the user gave the path."""

    path: Path
    option: str

    def check(self, run_dir: Path | None = None) -> None:
        """Raise `InputError` unless the path is unused or an empty folder. `run_dir` may not exist yet."""
        if run_dir is not None and run_dir.resolve().is_relative_to(self.path.resolve()):
            raise InputError(f"{self.path} holds the run itself.", key=self.option, hint="Choose another folder.")
        _require_writable(self.path, self.option, run_dir)
        if self.path.exists() and (not self.path.is_dir() or any(self.path.iterdir())):
            raise InputError(f"{self.path} exists already.", key=self.option)

    @contextmanager
    def filling(self) -> Iterator[Path]:
        """Yield an empty folder, whose contents move to the path if the block succeeds.

        Files that have appeared at the path since `check` stay. If one has the name of a new file, nothing moves.
        """
        _require_writable(self.path, self.option)
        target = self.path.resolve()
        draft = _draft_in(target if target.is_dir() else target.parent)  # The folder may be a mount point.
        draft.mkdir(parents=True)
        try:
            yield draft
            for path in [*draft.rglob("*"), draft]:
                sync(path)
            self._move(draft, target)
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def _move(self, draft: Path, target: Path) -> None:
        if not target.exists():
            draft.rename(target)  # This fails if files appear there at the last instant.
            sync(target.parent)
            return
        # A model's config.json goes last, so that a folder which a kill left half filled does not load.
        names = sorted((item.name for item in draft.iterdir()), key=lambda name: name == "config.json")
        taken = [target / name for name in names if os.path.lexists(target / name)] if target.is_dir() else [target]
        if taken:
            raise InputError(f"{taken[0]} has appeared in the meantime, so nothing was written there.", key=self.option)
        for name in names:
            (draft / name).rename(target / name)
        sync(target)


def require_outside_runs(path: Path, option: str, run_dir: Path | None = None) -> None:
    """Raise `InputError` if the path is among the files of a run, which that run may replace or delete."""
    resolved, coming = path.resolve(), run_dir and run_dir.resolve()
    for entry in (resolved, *resolved.parents):
        if entry.name in RUN_ENTRIES and (entry.parent == coming or (entry.parent / "lineage.json").is_file()):
            problem = f"{path} is among the files of the run {entry.parent}"
            raise InputError(problem, key=option, hint="Choose another place.")


def is_evaluation_metrics(path: Path) -> bool:
    """Return whether the file has the form that `pawl eval --output` writes."""
    with path.open("rb") as stream:
        names = _keys_of(stream.read(1 << 24))
    return bool(names) and all(name.startswith(_METRIC_SECTIONS) for name in names)


def is_evaluation_samples(path: Path) -> bool:
    """Return whether the file has the form that `pawl eval --samples` writes."""
    with path.open("rb") as lines:
        return all({"model", "source", "row", "prompt"} <= _keys_of(line) for line in lines)


def _keys_of(text: bytes) -> set[str]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return set()
    return set(value) if isinstance(value, dict) else set()


def _require_writable(path: Path, option: str, run_dir: Path | None = None) -> None:
    require_outside_runs(path, option, run_dir)
    resolved = path.resolve()
    nearest = resolved if resolved.is_dir() else next(parent for parent in resolved.parents if parent.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"cannot write {path}, because {nearest} is not a folder that you can write to.", key=option)


def _draft_in(folder: Path) -> Path:
    """Return an unused name for a draft, since Pawl may not delete an existing file in the user's folder."""
    return folder / f".pawl-{uuid.uuid4().hex[:12]}.partial"
