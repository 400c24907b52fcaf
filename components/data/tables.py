"""Opens a dataset from files, a Hub id, a repository or a generator, and applies the user's transform to its rows."""

import json
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pawl.components.config.data import DataSource
from pawl.components.core import paths
from pawl.components.core.user_code import described, load_function
from pawl.components.data.generators import pictures, tool_tasks, word_problems
from pawl.components.data.given_rows import given_table, is_rows_name
from pawl.components.data.readers.file_rows import list_files, read_file
from pawl.components.data.readers.hub import hub_table
from pawl.components.data.readers.local import local_table
from pawl.components.errors import InputError
from pawl.components.records import Row
from pawl.components.rewards import reasoning_tasks
from pawl.components.rows.columns import Columns
from pawl.components.rows.row_store import SourceFile, Table

RepositoryReader = Callable[[DataSource], Table]

# For each built-in dataset and each of its subsets, the function from a split's name to its rows.
_GENERATORS: dict[str, dict[str | None, Callable[[str], list[Row]]]] = {
    word_problems.NAME: {x: partial(word_problems.generate, subset=x) for x in (None, *word_problems.SUBSETS)},
    pictures.NAME: {None: pictures.generate},
    **{name: {None: partial(tool_tasks.generate, name)} for name in tool_tasks.GENERATORS},
}
_GENERATED = (*_GENERATORS, reasoning_tasks.NAME)


def open_table(
    source: DataSource,
    held_out: bool,
    read_repository: RepositoryReader | None = None,
    held_out_files: Collection[Path] = (),
    key: str = "data",
) -> Table:
    """Open a dataset's rows. The `held_out_files` are left out of a folder or a pattern. `key` is the recipe's."""
    if source.transform:
        table = open_table(replace(source, transform=None, options={}), held_out, read_repository, held_out_files, key)
        return _transformed(table, source.transform, source.options)
    if source.options and source.name != reasoning_tasks.NAME:
        raise InputError(f"{source.name or source.repo}: only {reasoning_tasks.NAME} or a transform takes options")
    if source.name is None:
        if read_repository is None:
            raise InputError(f"{source.repo}: data in a repository is read through pawl.pipelines")
        return read_repository(source)
    if is_rows_name(source.name):
        return given_table(source, key)
    if is_local(source):
        return local_table(source, held_out, held_out_files)
    if source.name in _GENERATED:
        return _generated_table(source, source.split or ("validation" if held_out else "train"))
    return hub_table(source, held_out)


def is_local(source: DataSource) -> bool:
    """Return whether a source names a file, a folder or a pattern."""
    if source.name is None or paths.is_hub_id(source.name) or is_rows_name(source.name):
        return False
    return source.name not in _GENERATED or Path(source.name).exists()


def read_table(path: Path, columns: Columns = Columns()) -> Table:  # noqa: B008 (frozen)
    """Read the rows of a file, or of all the files that a folder or a pattern stands for, whatever their splits."""
    return Table(str(path), (read_file(file, str(file), {}, columns) for file in list_files(path, columns).rows))


def _generated_table(source: DataSource, split: str) -> Table:
    name, origin = str(source.name), {}
    if source.revision or split not in ("train", "validation"):
        raise InputError(f"{name} has the splits train and validation, and no revisions")
    if name == reasoning_tasks.NAME:
        rows = reasoning_tasks.generate(source.subset, split, source.options)
        origin = {"version": reasoning_tasks.package_version(), "subset": source.subset, "options": source.options}
        name = f"{name} {source.subset}"
    elif generate := _GENERATORS[name].get(source.subset or None):
        rows = [json.dumps(row).encode() for row in generate(split)]
    else:
        subsets = " and ".join(filter(None, _GENERATORS[name]))
        raise InputError(f"{name} has the subsets {subsets}" if subsets else f"{name} has no subsets")
    return Table(name, [(SourceFile(name, "row", {"built_in": name, "split": split, **origin}), enumerate(rows, 1))])


def _transformed(table: Table, reference: str, options: dict[str, Any]) -> Table:
    """Apply the user's transform to a table. The lineage hashes the new rows, so the code needs no hash."""
    last = -1

    def read() -> Iterator[dict[str, object]]:
        nonlocal last
        for last, row in enumerate(table):  # noqa: B007 (an error names the last row read)
            yield row

    def written() -> Iterator[bytes]:
        try:
            for row in load_function(reference, "transform")(read(), **options):
                yield json.dumps(row, ensure_ascii=False).encode()
        except Exception as error:
            where = table.where(last) if last >= 0 else table.name
            raise InputError(f"{where}: the transform {reference} failed: {described(error, 'transform')}") from None

    name = f"{table.name} after {reference.rpartition(':')[2]}"
    origins = [file.origin for file in table.files]
    delimiters = {file.delimiter for file in table.files}
    origin = origins[0] if len(origins) == 1 else {"files": origins}
    file = SourceFile(name, "row", origin, delimiters.pop() if len(delimiters) == 1 else None, table.notes())
    return Table(name, [(file, enumerate(written(), 1))])
