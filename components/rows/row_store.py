"""A dataset's rows, kept on disk as JSON text with the file and line of each, and a cache for scans of them."""

import contextlib
import hashlib
import json
import os
import tempfile
import time
import uuid
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from pawl.components.core.files import digest_of
from pawl.components.core.home import private_folder
from pawl.components.errors import InputError
from pawl.components.records import Row

MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 64
_BLOCK_BYTES = 2**16
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

Origin = dict[str, Any]
NumberedRows = Iterable[tuple[int, bytes]]  # Each row's line or position in its file, and its JSON.
MIN_CACHED_ROWS = 20_000  # A smaller dataset is quick to scan again.
_UNUSED_SECONDS = 30 * 86_400


@dataclass(eq=False)
class SourceFile:
    """One file, or one split of a Hub dataset. Its reader fills in what it finds as the rows are read."""

    name: str
    unit: str  # What its rows' numbers count: "line" or "row".
    origin: Origin
    delimiter: str | None = None  # Of a CSV file.
    notes: list[str] = field(default_factory=list)  # Messages for the user about what the reader left out.

    @cached_property
    def folder(self) -> Path | None:
        return Path(self.origin["path"]).absolute().parent if self.origin.keys() == {"path", "sha256"} else None


def too_large(where: str) -> InputError:
    return InputError(f"{where}: too large: a row may have {MAX_ROW_BYTES // 2**20} MiB")


def not_json(where: str, error: Exception) -> InputError:
    if isinstance(error, RecursionError):
        return InputError(f"{where}: {_TOO_DEEP}")
    reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    return InputError(f"{where}: not valid JSON: {reason}")


class _NamedFile:
    """A picklable file, which is opened by the process that first reads it."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def fileno(self) -> int:
        return self._descriptor

    @cached_property
    def _descriptor(self) -> int:
        descriptor = os.open(self._path, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        return descriptor


class Table:
    """A dataset's rows. Memory holds only two numbers for each.

    The rows are copied to an anonymous temporary file, so that editing a dataset cannot change a run that uses it.
    """

    def __init__(self, name: str, files: Iterable[tuple[SourceFile, NumberedRows]]) -> None:
        self.name = name
        self.files: list[SourceFile] = []
        self._starts: list[int] = []  # The index of each file's first row.
        self._offsets, self._numbers = array("q", [0]), array("q")
        self._file = tempfile.TemporaryFile(buffering=_BLOCK_BYTES)  # noqa: SIM115 (open for as long as the table lives)
        weakref.finalize(self, self._file.close)
        self._extras: Callable[[int], Row] | None = None
        self._digest = ""
        for file, rows in files:
            self._add(file, rows)
        if not self._numbers:
            raise InputError(f"{name}: has no rows")
        self._file.flush()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        row = self._parsed(index, self._read(index, index + 1))
        return row | self._extras(index) if self._extras else row

    def __iter__(self) -> Iterator[Row]:
        return (row | self._extras(index) if self._extras else row for index, row in enumerate(self._stored_rows()))

    def add_columns(self, extras: Callable[[int], Row]) -> None:
        """Add `extras(index)` to each row as it is read. The function must be picklable, and no digest covers it."""
        self._extras = extras

    def spans(self) -> list[tuple[SourceFile, range]]:
        """Return each file with the indices of its rows."""
        return list(zip(self.files, map(range, self._starts, [*self._starts[1:], len(self)]), strict=True))

    def slice(self, rows: range) -> Iterator[tuple[SourceFile, NumberedRows]]:
        """Yield a range of rows in the form from which another table is built."""
        for file, span in self.spans():
            if both := range(max(span.start, rows.start), min(span.stop, rows.stop)):
                yield file, ((self._numbers[index], self._read(index, index + 1)) for index in both)

    def notes(self) -> list[str]:
        return [note for file in self.files for note in file.notes]

    def _stored_rows(self) -> Iterator[Row]:
        first, offsets = 0, self._offsets
        while first < len(self):
            end = max(first + 1, bisect_right(offsets, offsets[first] + _BLOCK_BYTES) - 1)
            block, start = self._read(first, end), offsets[first]
            for index in range(first, end):
                yield self._parsed(index, block[offsets[index] - start : offsets[index + 1] - start])
            first = end

    def copied_to(self, path: Path) -> "Table":
        """Copy the rows to `path`, and return a table that can be pickled for any process that can read it."""
        with path.open("wb") as target:
            for start in range(0, self._offsets[-1], _BLOCK_BYTES):
                target.write(os.pread(self._file.fileno(), _BLOCK_BYTES, start))
        table: Any = copy(self)
        # Ray shares NumPy arrays between the processes that it sends them to, where it would copy others.
        table._file, table._offsets, table._numbers = _NamedFile(path), *map(np.asarray, (self._offsets, self._numbers))
        return table

    def where(self, index: int) -> str:
        file = self._file_of(index)
        return f"{file.name}, {file.unit} {self._numbers[index]}"

    def folder(self, index: int) -> Path | None:
        """Return the folder of a row's file, if that file is local."""
        return self._file_of(index).folder

    def digest(self) -> str:
        """Return a hash of the rows' content, which is the same however the files are encoded, spaced or named."""
        if not self._digest:
            self._digest = cached_scan(len(self), lambda: ("digest", self.text_digest), self._hash_rows).tobytes().hex()
        return self._digest

    @cached_property
    def text_digest(self) -> str:
        """A hash of the rows' stored text. It is much quicker than `digest`, since no row is parsed."""
        digest = hashlib.sha256(self._offsets)
        for start in range(0, self._offsets[-1], _BLOCK_BYTES):
            digest.update(os.pread(self._file.fileno(), _BLOCK_BYTES, start))
        return digest.hexdigest()

    def _hash_rows(self) -> np.ndarray:
        digest, encode = hashlib.sha256(), json.JSONEncoder(sort_keys=True).encode
        for row in self._stored_rows():
            digest.update(encode(row).encode())
        return np.frombuffer(digest.digest(), np.uint8)

    def _file_of(self, index: int) -> SourceFile:
        return self.files[bisect_right(self._starts, index) - 1]

    def _read(self, first: int, end: int) -> bytes:
        return os.pread(self._file.fileno(), self._offsets[end] - self._offsets[first], self._offsets[first])

    def _parsed(self, index: int, text: bytes) -> Row:
        try:
            row = json.loads(text.decode())
        except (ValueError, RecursionError) as error:
            raise not_json(self.where(index), error) from None
        if not isinstance(row, dict):
            raise InputError(f'{self.where(index)}: a row must be a JSON object, such as {{"prompt": "..."}}')
        if text.count(b"{") + text.count(b"[") > MAX_DEPTH and _depth(row) > MAX_DEPTH:
            raise InputError(f"{self.where(index)}: {_TOO_DEEP}")
        return row

    def _add(self, file: SourceFile, rows: NumberedRows) -> None:
        self.files.append(file)
        self._starts.append(len(self))
        end = self._offsets[-1]
        for number, text in rows:
            if len(text) > MAX_ROW_BYTES:
                raise too_large(f"{file.name}, {file.unit} {number}")
            end += self._file.write(text)
            self._offsets.append(end)
            self._numbers.append(number)


def _depth(row: Row) -> int:
    depth = 0
    level: list[Any] = [row]
    while level:
        depth += 1
        children = (child for value in level for child in (value.values() if isinstance(value, dict) else value))
        level = [child for child in children if isinstance(child, dict | list)]
    return depth


def cached_scan(num_rows: int, inputs: Callable[[], tuple[Any, ...]], compute: Callable[[], np.ndarray]) -> np.ndarray:
    """Return `compute()`, cached on disk so that the next process need not scan a large dataset again.

    `inputs()` must cover all that the result depends on. A bad cache only costs time.
    """
    if num_rows < MIN_CACHED_ROWS:
        return compute()
    try:
        folder = private_folder("scans")
    except (InputError, OSError):
        return compute()
    path = folder / f"{digest_of(_code_digest(), *inputs())}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path) as stored:
        result = stored["result"]  # The archive's checksum is verified on reading.
        with contextlib.suppress(OSError):
            path.touch()
        return result
    result = compute()
    with contextlib.suppress(OSError):
        partial = folder / f"{uuid.uuid4().hex}.npz"  # Several processes may write the same entry at once.
        np.savez(partial, result=result)
        partial.replace(path)
        for other in folder.glob("*.npz"):
            if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                other.unlink()
    return result


@cache
def _code_digest() -> str:
    folders = (Path(__file__).parents[1] / name for name in ("data", "chat", "rows", "images", "rewards"))
    code = b"".join(file.read_bytes() for folder in folders for file in sorted(folder.rglob("*.py")))
    return hashlib.sha256(code + version("transformers").encode()).hexdigest()
