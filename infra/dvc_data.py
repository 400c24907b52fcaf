"""Rows from a file in a DVC or Git repository, at a revision."""

import tempfile
from pathlib import Path, PurePosixPath

from pawl.components.data.columns import Columns
from pawl.components.data.spool import Table
from pawl.components.data.tables import read_file
from pawl.components.errors import InputError, brief
from pawl.components.recipe.data import DataSource


def read_repository(source: DataSource) -> Table:
    from dvc.api import DVCFileSystem

    revision = source.revision or "HEAD"  # Never the working tree, which no commit would describe.
    name = f"{source.path} in {source.repo} at {revision}"
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, PurePosixPath(str(source.path)).name)
        try:
            repository = DVCFileSystem(source.repo, rev=revision, skip_instance_cache=True)
            path = "/" + str(source.path).lstrip("/")
            details, commit = repository.info(path), repository.repo.get_rev()
            if details["type"] == "file":
                repository.get_file(path, str(copy))
            repository.repo.close()
        except Exception as error:  # DVC, Git and each kind of remote have their own types for this one fault.
            raise InputError(f"{name}: cannot be fetched ({brief(error)})") from None
        if not copy.is_file():
            raise InputError(f"{name}: is a folder, not a file")
        origin = {"repo": source.repo, "path": source.path, "revision": revision, "commit": commit}
        return Table(name, [read_file(copy, name, origin | {"md5": details.get("md5")}, Columns.of(source))])
