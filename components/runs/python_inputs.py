"""Keeps in a run directory what its recipe was given from Python: the rows, and the source of each callable."""

from pathlib import Path

from pawl.components.config.schema import Recipe
from pawl.components.core import callables, files
from pawl.components.data import given_rows
from pawl.components.storage.run_directory import RunDirectory


def keep_python_inputs(directory: RunDirectory, recipe: Recipe, parent: RunDirectory | None = None) -> None:
    """Write the files that the run lacks or has damaged. A fork also gets the sources of its parent's callables."""
    folder, written = _folder(directory), []
    for file in _folder(parent).glob("*.txt") if parent else ():
        files.link_or_copy(file, folder / file.name)
    for name in given_rows.names_in(recipe):
        if not given_rows.is_intact(file := folder / f"{name}.jsonl"):
            _write_rows(name, file)
        written.append(file)
    for source in callables.sources_in(recipe):
        if text := callables.source_text(source):
            if not (file := folder / f"{source}.txt").is_file() or not directory.checksums.has_recorded(file):
                files.write_atomically(file, text.encode(errors="backslashreplace"))
            written.append(file)
    directory.checksums.record([file for file in written if not directory.checksums.has_recorded(file)])


def _folder(directory: RunDirectory) -> Path:
    return directory.path / given_rows.INPUTS_FOLDER


def _write_rows(name: str, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    partial = files.partial_path(file)
    try:
        with partial.open("wb") as stream:
            stream.writelines(given_rows.lines_of(name))
        files.sync(partial)
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)
    files.sync(file.parent)
