"""Rows that are given from Python in place of a file's name.

A recipe names them `python-rows-HASH`. The process that was given them has them in a temporary file, and each run
that uses them has a copy. Since the name is a hash of the content, any copy will do.
"""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pawl.components.config.data import DataSource
from pawl.components.core.files import hash_file
from pawl.components.data.readers.python_rows import json_rows_of
from pawl.components.data.readers.splits import choose
from pawl.components.errors import DamagedError, InputError
from pawl.components.rows.row_store import SourceFile, Table

INPUTS_FOLDER = "inputs"  # Within a run directory, beside its recipe.
_PREFIX = "python-rows-"
_NAME = re.compile(rf"{_PREFIX}[0-9a-f]{{32}}")
_given: dict[str, Table] = {}
_folders: dict[Path, None] = {}


def register(container: Any, key: str, split: str | None = None, held_out: bool = False) -> str:
    """Copy the rows as they are now, and return their name."""
    table = Table(key, [(SourceFile(key, "row", {}), json_rows_of(container, key, split, held_out))])
    digest = hashlib.sha256()
    for _, text in _rows(table):
        digest.update(text + b"\n")
    _given.setdefault(name := _PREFIX + digest.hexdigest()[:32], table)
    return name


def look_beside(recipe_file: Path) -> None:
    """Let this process find the rows that are kept with a run's recipe."""
    _folders[recipe_file.absolute().parent / INPUTS_FOLDER] = None


def is_rows_name(name: str | None) -> bool:
    return bool(name and _NAME.fullmatch(name))


def names_in(recipe: object) -> list[str]:
    return list(dict.fromkeys(_NAME.findall(repr(recipe))))


def is_intact(file: Path) -> bool:
    return file.is_file() and _PREFIX + hash_file(file)[:32] == file.stem


def lines_of(name: str) -> Iterator[bytes]:
    """Yield the lines of the JSONL file of these rows."""
    if name in _given:
        yield from (text + b"\n" for _, text in _rows(_given[name]))
        return
    copies = [file for folder in reversed(_folders) if (file := folder / f"{name}.jsonl").is_file()]
    hint = f"Pass the rows again from Python, or use the recipe.yaml that is beside their run's {INPUTS_FOLDER} folder."
    if not copies:
        raise InputError(f"{name}: these rows were given from Python, and there is no {name}.jsonl", hint=hint)
    if not (intact := next(filter(is_intact, copies), None)):
        raise DamagedError(f"{copies[0]} does not match its hash", hint="Pass the rows again from Python.")
    with intact.open("rb") as stream:
        yield from stream


def given_table(source: DataSource, key: str) -> Table:
    """Open the rows that a source names. Messages call them by their `key` in the recipe."""
    name = str(source.name)
    if source.subset or source.revision:
        raise InputError("rows from Python have no subsets or revisions", key=key)
    rows = enumerate((line.removesuffix(b"\n") for line in lines_of(name)), 1)
    table = Table(key, [(SourceFile(key, "row", {"python": name}), rows)])
    if source.split is None:
        return table
    terms = choose(key, ["train"], source.split, held_out=False)
    return Table(key, (file for term in terms for file in table.slice(term.rows(len(table), key))))


def _rows(table: Table) -> Iterator[tuple[int, bytes]]:
    return (row for _, rows in table.slice(range(len(table))) for row in rows)
