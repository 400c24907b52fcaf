"""Opening a dataset: files, a Hub id, a repository or a generator."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from pawl.components.data import paths, pictures, tool_tasks, word_problems
from pawl.components.data.arrow_rows import arrow_rows, hub_rows, parquet_rows
from pawl.components.data.columns import Columns
from pawl.components.data.csv_rows import csv_rows
from pawl.components.data.json_rows import json_rows
from pawl.components.data.spool import NumberedRows, Origin, Piece, Table
from pawl.components.data.text import open_text
from pawl.components.data.transforming import transformed
from pawl.components.environments import reasoning_tasks
from pawl.components.errors import InputError
from pawl.components.recipe.data import DataSource
from pawl.components.records import Row
from pawl.components.storage.files import hash_file

RepositoryReader = Callable[[DataSource], Table]


def open_table(source: DataSource, held_out: bool, read_repository: RepositoryReader | None = None) -> Table:
    if source.transform:
        return transformed(open_table(replace(source, transform=None, options={}), held_out, read_repository), source)
    if source.options and source.name != reasoning_tasks.NAME:
        raise InputError(f"{source.name or source.repo}: only {reasoning_tasks.NAME} or a transform takes options")
    if source.name is None:
        if read_repository is None:
            raise InputError(f"{source.repo}: data in a repository is read through pawl.pipelines")
        return read_repository(source)
    if paths.is_hub_id(source.name):
        piece, rows = hub_rows(source, held_out)
        return Table(piece.name, [(piece, rows)])
    path = Path(source.name).expanduser()
    if source.name in _GENERATED and not path.exists():
        return _GENERATED[source.name](source, source.split or ("validation" if held_out else "train"))
    if source.subset or source.split or source.revision:
        raise InputError(f"{path}: subset, split and revision are for Hub datasets, not files")
    return read_table(path, Columns.of(source))


def read_table(path: Path, columns: Columns = Columns()) -> Table:  # noqa: B008 (frozen)
    """The rows of a file, or of all the files that a folder or a glob stands for."""
    return Table(str(path), (read_file(file, str(file), {}, columns) for file in paths.row_files(path)))


def read_file(path: Path, name: str, origin: Origin, columns: Columns) -> tuple[Piece, NumberedRows]:
    """`name` and `origin` say what the file is a copy of, if it is one."""
    suffix = paths.format_suffix(path)
    try:  # A pipe can be read only once.
        origin = (origin or {"path": name}) | {"sha256": None if path.is_fifo() else hash_file(path)}
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}") from None
    if suffix in paths.UNREADABLE_SUFFIXES:
        raise InputError(f"{name}: {suffix} files cannot be read; convert it to JSONL, CSV or Parquet")
    if suffix == paths.ARROW_SUFFIX:
        return Piece(name, "row", origin), arrow_rows(path, name)
    if suffix in paths.PARQUET_SUFFIXES:
        return Piece(name, "row", origin), parquet_rows(path, name)
    return Piece(name, "line", origin), _text_rows(path, name, columns.known_names())


def _text_rows(path: Path, name: str, known_names: Collection[str]) -> Iterator[tuple[int, bytes]]:
    suffix = paths.format_suffix(path)
    with open_text(path, name) as stream:
        if suffix in paths.CSV_SUFFIXES:
            yield from csv_rows(stream, name, known_names, tabs=suffix != ".csv")
        else:
            yield from json_rows(stream, name, may_be_wrapped=suffix == ".json")


def _word_problems(source: DataSource, split: str) -> Table:
    name = word_problems.NAME
    if source.subset not in (None, *word_problems.SUBSETS) or source.revision or split not in word_problems.SPLITS:
        subsets, splits = " and ".join(word_problems.SUBSETS), " and ".join(word_problems.SPLITS)
        raise InputError(f"{name} has the subsets {subsets}, the splits {splits}, and no revisions")
    return _generated(name, split, (json.dumps(row).encode() for row in word_problems.generate(split, source.subset)))


def _plain_task(
    generate: Callable[[str], Iterable[Row]], splits: Collection[str], source: DataSource, split: str
) -> Table:
    name = str(source.name)
    if source.subset or source.revision or split not in splits:
        raise InputError(f"{name} has the splits {' and '.join(splits)}, and no subsets or revisions")
    return _generated(name, split, (json.dumps(row).encode() for row in generate(split)))


def _reasoning_task(source: DataSource, split: str) -> Table:
    name = reasoning_tasks.NAME
    if source.revision or split not in reasoning_tasks.SIZES:
        raise InputError(f"{name} has the splits {' and '.join(reasoning_tasks.SIZES)}, and no revisions")
    rows = reasoning_tasks.generate(source.subset, split, source.options)
    origin = {"version": reasoning_tasks.package_version(), "subset": source.subset, "options": source.options}
    return _generated(f"{name} {source.subset}", split, rows, **origin)


def _generated(name: str, split: str, rows: Iterable[bytes], **origin: object) -> Table:
    return Table(name, [(Piece(name, "row", {"built_in": name, "split": split, **origin}), enumerate(rows, 1))])


_GENERATED: dict[str, Callable[[DataSource, str], Table]] = {
    word_problems.NAME: _word_problems,
    pictures.NAME: partial(_plain_task, pictures.generate, pictures.SPLITS),
    reasoning_tasks.NAME: _reasoning_task,
    **{
        name: partial(_plain_task, partial(tool_tasks.generate, name), tool_tasks.SPLITS)
        for name in tool_tasks.GENERATORS
    },
}
