"""Rows from a file in a DVC or Git repository, at a revision."""

import tempfile
from pathlib import Path, PurePosixPath

from pawl.components.config.data import DataSource
from pawl.components.core.pins import pin_commit, pinned_revision
from pawl.components.data.readers.file_rows import read_file
from pawl.components.errors import InputError, brief
from pawl.components.rows.columns import Columns
from pawl.components.rows.row_store import Table


def read_repository(source: DataSource) -> Table:
    """Fetch and read a dataset's file, and pin the commit that its revision stood for."""
    from dvc.api import DVCFileSystem

    revision = source.revision or "HEAD"  # Never the working tree, which no commit would describe.
    pin = f"repo/{source.repo}"
    name = f"{source.path} in {source.repo} at {revision}"
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, PurePosixPath(str(source.path)).name)
        try:
            repository = DVCFileSystem(source.repo, rev=pinned_revision(pin, revision), skip_instance_cache=True)
            path = "/" + str(source.path).lstrip("/")
            details, commit = repository.info(path), repository.repo.get_rev()
            if details["type"] == "file":
                repository.get_file(path, str(copy))
            repository.repo.close()
        except Exception as error:  # DVC, Git and each kind of remote have different exception types.
            raise InputError(f"{name}: cannot be fetched ({brief(error)})") from None
        if not copy.is_file():
            raise InputError(f"{name}: is a folder, not a file")
        pin_commit(pin, revision, commit)
        origin = {"repo": source.repo, "path": source.path, "revision": revision, "commit": commit}
        return Table(name, [read_file(copy, name, origin | {"md5": details.get("md5")}, Columns.of(source))])
