"""A dataset's rows, kept on disk as JSON text, with the place that each came from."""

import hashlib
import json
import os
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from pawl.components.data.cache import remembered
from pawl.components.errors import InputError
from pawl.components.records import Row

MAX_ROW_BYTES = 16 * 2**20
MAX_DEPTH = 64
_BLOCK_BYTES = 2**16
_TOO_DEEP = f"nested more than {MAX_DEPTH} levels deep"

Origin = dict[str, Any]
NumberedRows = Iterable[tuple[int, bytes]]  # Each row's line or position in its file, and its JSON.


@dataclass(frozen=True)
class Piece:
    """One file, or one split of a Hub dataset."""

    name: str
    unit: str  # What its rows' numbers count: "line" or "row".
    origin: Origin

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
    """Opened by the process that first reads it."""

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
    """The rows are copied to a nameless temporary file, so that editing a dataset cannot change a run that uses it.

    Memory holds two numbers for each row.
    """

    def __init__(self, name: str, pieces: Iterable[tuple[Piece, NumberedRows]]) -> None:
        self.name = name
        self.pieces: list[Piece] = []
        self._starts: list[int] = []  # The index of each piece's first row.
        self._offsets, self._numbers = array("q", [0]), array("q")
        self._file = tempfile.TemporaryFile(buffering=_BLOCK_BYTES)  # noqa: SIM115 (open for as long as the table lives)
        weakref.finalize(self, self._file.close)
        for piece, rows in pieces:
            self._add(piece, rows)
        if not self._numbers:
            raise InputError(f"{name}: has no rows")
        self._file.flush()

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, index: int) -> Row:
        return self._parsed(index, self._read(index, index + 1))

    def __iter__(self) -> Iterator[Row]:
        first, offsets = 0, self._offsets
        while first < len(self):
            end = max(first + 1, bisect_right(offsets, offsets[first] + _BLOCK_BYTES) - 1)
            block, start = self._read(first, end), offsets[first]
            for index in range(first, end):
                yield self._parsed(index, block[offsets[index] - start : offsets[index + 1] - start])
            first = end

    def copied_to(self, path: Path) -> "Table":
        """The same rows, in a table that can be pickled for any process that sees `path`."""
        with path.open("wb") as target:
            for start in range(0, self._offsets[-1], _BLOCK_BYTES):
                target.write(os.pread(self._file.fileno(), _BLOCK_BYTES, start))
        table: Any = copy(self)
        # Arrays of NumPy's are shared between the processes that Ray sends them to.
        table._file, table._offsets, table._numbers = _NamedFile(path), *map(np.asarray, (self._offsets, self._numbers))
        return table

    def where(self, index: int) -> str:
        piece = self._piece_of(index)
        return f"{piece.name}, {piece.unit} {self._numbers[index]}"

    def folder(self, index: int) -> Path | None:
        """That of the row's file, if it is a local one."""
        return self._piece_of(index).folder

    def digest(self) -> str:
        """A hash of the rows' content, the same however the files are encoded, spaced or named."""
        return self._content_digest

    @cached_property
    def text_digest(self) -> str:
        """Much quicker than `digest`, since no row is parsed."""
        digest = hashlib.sha256(self._offsets)
        for start in range(0, self._offsets[-1], _BLOCK_BYTES):
            digest.update(os.pread(self._file.fileno(), _BLOCK_BYTES, start))
        return digest.hexdigest()

    @cached_property
    def _content_digest(self) -> str:
        def compute() -> np.ndarray:
            digest, encode = hashlib.sha256(), json.JSONEncoder(sort_keys=True).encode
            for row in self:
                digest.update(encode(row).encode())
            return np.frombuffer(digest.digest(), np.uint8)

        return remembered(len(self), lambda: ("digest", self.text_digest), compute).tobytes().hex()

    def _piece_of(self, index: int) -> Piece:
        return self.pieces[bisect_right(self._starts, index) - 1]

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

    def _add(self, piece: Piece, rows: NumberedRows) -> None:
        self.pieces.append(piece)
        self._starts.append(len(self))
        end = self._offsets[-1]
        for number, text in rows:
            if len(text) > MAX_ROW_BYTES:
                raise too_large(f"{piece.name}, {piece.unit} {number}")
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
