"""A pipeline's directory, which keeps every version of each stage and a link to the current one.

versions/sft-1f0c9a41d2e7/    a run, named by a hash of its inputs
sft -> versions/sft-1f0c9a41d2e7
"""

from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pawl.components.core import files, locks
from pawl.components.errors import InputError, is_disk_full
from pawl.components.storage.outputs import require_outside_runs
from pawl.components.storage.run_directory import RunDirectory

_VERSIONS = "versions"


class PipelineDirectory:
    """The files of one pipeline. Creating this object reads and writes nothing."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.flow_run_file = self.path / _VERSIONS / ".flow_run"  # The id of the latest Prefect flow run.

    def version(self, stage: str, key: str) -> Path:
        return self.path / _VERSIONS / f"{stage}-{key}"

    def current(self, stage: str) -> Path | None:
        """Return the version that the stage's link leads to, or None if Pawl has made no such link."""
        link = self.path / stage
        target = link.readlink() if link.is_symlink() else Path()
        is_ours = target.parent == Path(_VERSIONS) and target.name.startswith(f"{stage}-")
        return self.path / target if is_ours else None

    def link(self, stage: str, version: Path) -> None:
        if self.current(stage) != version:
            draft = files.partial_path(self.path / stage)
            draft.unlink(missing_ok=True)
            draft.symlink_to(version.relative_to(self.path))  # It is relative, so the directory can be moved.
            draft.replace(self.path / stage)
            files.sync(self.path)

    def unlink_all_but(self, kept: Container[str]) -> None:
        for name in [item.name for item in self.path.iterdir()]:
            if name not in kept and self.current(name):
                (self.path / name).unlink()
        files.sync(self.path)

    def check(self, stages: Iterable[str]) -> None:
        """Raise `InputError` if the path is a run's, or if something of the user's is where a link would go."""
        require_outside_runs(self.path, "--run-dir")
        hint = "Choose another --run-dir."
        if RunDirectory(self.path).lineage_file.exists():
            raise InputError(f"{self.path} holds a single run, not a pipeline", hint=hint)
        for stage in stages:
            if ((place := self.path / stage).exists() or place.is_symlink()) and not self.current(stage):
                raise InputError(f"{place} exists, and is not Pawl's link to a version of that stage", hint=hint)

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Create the directory if necessary, and hold its lock so that no other process runs a pipeline in it."""
        try:
            (self.path / _VERSIONS).mkdir(parents=True, exist_ok=True)
            held = locks.try_lock(self.path / _VERSIONS / ".lock")
        except OSError as error:
            if is_disk_full(error):
                raise
            raise InputError(f"{self.path} cannot be the pipeline's directory: {error.strerror}") from None
        if held is None:
            raise InputError(f"{self.path} is in use by another process.")
        with held:
            yield
