"""Rows from CSV and TSV as spreadsheets save them. Every value stays the text that it is."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import TextIO

from pawl.components.data.columns import plain_name
from pawl.components.data.spool import MAX_ROW_BYTES, too_large
from pawl.components.data.text import encoded
from pawl.components.errors import InputError

_HEADER_WITHIN = 20  # Lines.
_DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    cells: list[str]


def csv_rows(stream: TextIO, name: str, known_names: Collection[str], tabs: bool) -> Iterator[tuple[int, bytes]]:
    """`known_names` are the columns that may be wanted, by which the header is told from a title above it."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    lines = _checked_lines(stream, name)
    opening = list(islice(lines, _HEADER_WITHIN))
    header = _find_header(opening, "\t" + _DELIMITERS if tabs else _DELIMITERS, known_names)
    if header is None:
        return
    columns = [cell.strip() for cell in header.cells]
    if twice := next((column for column in columns if column and columns.count(column) > 1), None):
        raise InputError(f"{name}, line {header.line}: two columns are named {twice!r}")
    needed = max(index for index, column in enumerate(columns) if column) + 1
    encode = json.JSONEncoder(ensure_ascii=False).encode
    for line, cells in _records(chain(opening[header.line :], lines), header, name):
        if [cell.strip() for cell in cells] == columns or not "".join(cells).strip():
            continue  # Files that were joined repeat the header.
        if len(cells) < needed or "".join(cells[needed:]).strip():
            raise InputError(
                f"{name}, line {line}: has {len(cells)} values, and the header in line {header.line} names {needed}. "
                f"A value that holds {header.delimiter!r} or a line break needs quotes around it."
            )
        yield line, encode({column: cell for column, cell in zip(columns, cells, strict=False) if column}).encode()


def _checked_lines(stream: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(encoded(line, name, number)) > MAX_ROW_BYTES:
            raise too_large(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _find_header(lines: list[str], delimiters: str, known_names: Collection[str]) -> _Header | None:
    """The first line with the most known names. With none, the first line that has several cells, or any."""
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's way to name the delimiter.
        lines, delimiters = ["", *lines[1:]], stated[1]

    def merit(header: _Header) -> tuple[int, bool, int, int]:
        named = [plain_name(cell) for cell in header.cells if cell.strip()]
        known = len({name for name in named if name in known_names})
        # A title is one cell, but so is the header of one column, whose values may hold any delimiter.
        return known, len(named) > 1 and not known, -header.line, len(named)

    headers = (
        _Header(number, delimiter, _header_cells(line, delimiter))
        for number, line in enumerate(lines, 1)
        for delimiter in delimiters
        if line.strip(f'{_DELIMITERS}" \n')
    )
    return max((header for header in headers if "".join(header.cells).strip()), key=merit, default=None)


def _header_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter))
    unspaced = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [" " * cell.startswith(" ") + bare for cell, bare in zip(cells, unspaced, strict=False)]


def _records(lines: Iterable[str], header: _Header, name: str) -> Iterator[tuple[int, list[str]]]:
    # Where the header has a space after each delimiter, that space is no part of a value either.
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=is_spaced, strict=True)
    line = header.line + 1
    try:
        for cells in reader:
            yield line, cells
            line = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{name}, line {line}") from None
        raise InputError(
            f"{name}, line {line}: a quoted value does not end properly ({error}). "
            'A value that begins with a quote is written like """this"" one".'
        ) from None
