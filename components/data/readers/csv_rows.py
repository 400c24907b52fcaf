"""A reader for CSV and TSV files as spreadsheets save them. Every value is kept as text.

The rows that a spreadsheet has around its data, such as totals, units and footnotes, are left out.
"""

import csv
import json
import math
import operator
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from typing import NamedTuple, TextIO

from pawl.components.core.text import encoded
from pawl.components.errors import InputError
from pawl.components.rows.columns import plain_name
from pawl.components.rows.row_store import MAX_ROW_BYTES, SourceFile, too_large

_HEADER_WITHIN = 20  # Lines.
_DELIMITERS = ",;\t|"
Record = tuple[int, list[str]]  # A line's number, and its cells.

# Labels as Excel, LibreOffice and Google Sheets write them in common languages, and as people type them.
_TOTAL = (
    r"(grand |overall |sub[- ]?|sous-)?totals?|total (result|général|general|geral)|totale( complessivo)?|(eind)?totaal"
    r"|(gesamt|zwischen)?(summe|ergebnis)|gesamt|(общий )?итого?|всего|razem|toplam|[合总總小][计計]|総計|합계|총계"
)
_MEAN = r"average|avg|mean|mittelwert|durchschnitt|moyenne|promedio|平均值?"
_NAMED_TOTAL = r"(?-i:(\w+ ){1,2}Total|Total( \w+){1,2})"  # Excel's subtotals: "Algebra Total".
_LABEL = re.compile(
    rf"[\s*]*(?:(?P<total>{_TOTAL})|(?P<sum>sum|suma|somme|soma|{_NAMED_TOTAL})|(?P<count>count|anzahl)|{_MEAN})"
    r"(?: \(.{1,20}\))?[\s*:.]*",
    re.IGNORECASE,
)
_FOOTNOTE = re.compile(
    rf"\s*(#|©|\*|({_TOTAL})[\s:.]*(\d+( \w+)?)?$|(source|notes?|quelle)\s*:|end of (file|data|report|table)\b"
    r"|(generated|exported|created|printed|downloaded|last updated)( on| by| at| from|:| \d)|\(?\d+ (rows|records)\b)",
    re.IGNORECASE,
)
_UNIT = re.compile(r"\s*(\([^\d()]{1,20}\)|\[[^\d\[\]]{1,20}\]|text|string|str|number|numeric|integer|int|float)\s*")
_NUMBER = re.compile(r"\s*[$€£¥]?\s*([-+]?\d[\d.,' \u00a0\u202f]{0,40}(?:[eE][-+]?\d+)?)\s*[$€£%]?\s*")
_FORMULA = re.compile(r"=\w+\(.*[A-Z]\$?\d+:\$?[A-Z].*\)")
_BLANK = re.compile(r"\s*([-\u2013\u2014]?|:?[-=_]{3,}:?)\s*")
_WITH_POINT = str.maketrans("", "", ",' \u00a0\u202f")
_WITH_COMMA = str.maketrans(",", ".", ".' \u00a0\u202f")


class _Header(NamedTuple):
    line: int
    delimiter: str
    cells: list[str]


def csv_rows(stream: TextIO, file: SourceFile, known_names: Collection[str], tabs: bool) -> Iterator[tuple[int, bytes]]:
    """Yield each row's line number and JSON. `known_names` are column names that distinguish a header from a title."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    name = file.name
    lines = _checked_lines(stream, name)
    first_lines = list(islice(lines, _HEADER_WITHIN))
    header = _find_header(first_lines, "\t" + _DELIMITERS if tabs else _DELIMITERS, known_names)
    if header is None:
        return
    columns = [cell.strip() for cell in header.cells]
    if twice := next((column for column in columns if column and columns.count(column) > 1), None):
        raise InputError(f"{name}, line {header.line}: two columns are named {twice!r}")
    file.delimiter = header.delimiter
    encode = json.JSONEncoder(ensure_ascii=False).encode
    records = _whole_records(_records(chain(first_lines[header.line :], lines), header, name), header, columns, name)
    for line, cells in _data_records(records, file):
        yield line, encode({column: cell for column, cell in zip(columns, cells, strict=False) if column}).encode()


def _whole_records(records: Iterable[Record], header: _Header, columns: list[str], name: str) -> Iterator[Record]:
    """Yield the records that have a value for each column, skip empty ones, and refuse the rest."""
    needed = max(index for index, column in enumerate(columns) if column) + 1
    for line, cells in records:
        if [cell.strip() for cell in cells] == columns or not "".join(cells).strip():
            continue  # Files that were joined repeat the header.
        if cells == ["```"]:
            continue  # Text copied from a chat ends with a code fence. The opening fence is skipped as a title.
        if len(cells) < needed or "".join(cells[needed:]).strip():
            raise InputError(
                f"{name}, line {line}: has {len(cells)} values, and the header in line {header.line} names {needed}. "
                f"A value that holds {header.delimiter!r} or a line break needs quotes around it."
            )
        yield line, cells[:needed]


def _checked_lines(stream: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: stream.readline(MAX_ROW_BYTES + 1), ""), 1):
        if len(encoded(line, name, number)) > MAX_ROW_BYTES:
            raise too_large(f"{name}, line {number}")
        yield line.removeprefix("\ufeff")


def _find_header(lines: list[str], delimiters: str, known_names: Collection[str]) -> _Header | None:
    """Return the first line with the most known names or, if none has any, the first with several cells, or any."""
    if lines and (stated := re.fullmatch(r'"?sep=(.)"?\s*', lines[0])):  # Excel's way to name the delimiter.
        lines, delimiters = ["", *lines[1:]], stated[1]

    def score(header: _Header) -> tuple[int, bool, int, int]:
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
    return max((header for header in headers if "".join(header.cells).strip()), key=score, default=None)


def _header_cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter))
    unspaced = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [f" {bare}" if cell.startswith(" ") else bare for cell, bare in zip(cells, unspaced, strict=False)]


def _records(lines: Iterable[str], header: _Header, name: str) -> Iterator[Record]:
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


class _Column(NamedTuple):
    """The count of a column's numbers so far, and their sum when read with a decimal point and with a decimal comma."""

    size: int = 0
    with_point: float = 0
    with_comma: float = 0

    def plus(self, number: str) -> "_Column":
        point, comma = _read_number(number, "."), _read_number(number, ",")
        return _Column(self.size + 1, self.with_point + point, self.with_comma + comma)

    def since(self, earlier: "_Column") -> "_Column":
        return _Column(*map(operator.sub, self, earlier))

    def gives(self, number: str, is_mean: bool) -> bool:
        """Return whether a number is the column's sum or mean, to the precision that it is written with."""
        for mark, total in ((".", self.with_point), (",", self.with_comma)):
            rounding = 0.5 * 0.1 ** len(number.partition(mark)[2]) if mark in number or not is_mean else 0
            if math.isclose(_read_number(number, mark), total / self.size if is_mean else total, abs_tol=rounding):
                return True
        return False


class _Sheet:
    """What is known of the rows of data so far."""

    def __init__(self) -> None:
        self.rows = 0
        self.has_lone_cells = False
        self._columns: dict[int, _Column] = {}
        self._at_last_total: dict[int, _Column] = {}

    def add(self, filled: dict[int, str]) -> None:
        self.rows += 1
        self.has_lone_cells |= len(filled) == 1
        for index, cell in filled.items():
            if number := _NUMBER.fullmatch(cell):
                self._columns[index] = self._columns.get(index, _Column()).plus(number[1])

    def take_total(self, label: re.Match[str], numbers: dict[int, str]) -> bool:
        """Return whether a number agrees with the rows above. If one does, the next subtotal starts here."""
        if not any(self._gives(label, index, cell) for index, cell in numbers.items()):
            return False
        self._at_last_total = dict(self._columns)
        return True

    def _gives(self, label: re.Match[str], index: int, cell: str) -> bool:
        if not (number := _NUMBER.fullmatch(cell)):
            return True  # A formula over other rows.
        whole, fewest = self._columns.get(index, _Column()), 1 if label["total"] else 2
        if label["count"] or (label["total"] and not whole.size):
            return self.rows >= fewest and number[1].strip() == str(self.rows)
        stretches = (x for x in (whole, whole.since(self._at_last_total.get(index, _Column()))) if x.size >= fewest)
        return any(x.gives(number[1].strip(), is_mean=not (label["total"] or label["sum"])) for x in stretches)


def _data_records(records: Iterable[Record], file: SourceFile) -> Iterator[Record]:
    """Leave out totals, a row of units, rules of dashes and closing footnotes, and report them in the file's notes.

    "total" and "mean" are also words that a row may ask about, so the numbers have to agree with the rows above.
    """
    sheet = _Sheet()
    left_out: list[Record] = []
    footnotes: list[Record] = []  # They are data after all if more data follows.
    doubtful: Record | None = None
    for record in records:
        cells = record[1]
        filled = {index: cell for index, cell in enumerate(cells) if not _BLANK.fullmatch(cell)}
        label, numbers = _label_and_numbers(filled)
        is_rule_or_units = not filled or (not sheet.rows and all(map(_UNIT.fullmatch, filled.values())))
        if len(cells) == 1:
            yield record
        elif (label and sheet.take_total(label, numbers)) or is_rule_or_units:
            left_out.append(record)
        elif sheet.rows and len(filled) == 1 and not sheet.has_lone_cells and _FOOTNOTE.match(filled[min(filled)]):
            footnotes.append(record)
        else:
            doubtful = record if label and label["total"] and numbers and sheet.rows else None
            sheet.add(filled)
            yield from (*footnotes, record)
            footnotes.clear()
    if doubtful:
        raise InputError(
            f"{file.name}, line {doubtful[0]}: {_shown(doubtful)} looks like a total, but is not the sum of the rows "
            "above. Delete it or, if it is a row like the others, move it up."
        )
    if left_out := sorted(left_out + footnotes):
        first = f"line {left_out[0][0]}, {_shown(left_out[0])}"
        file.notes.append(f"{file.name}: left out {len(left_out)} rows of totals, units or notes. First: {first}")


def _label_and_numbers(filled: dict[int, str]) -> tuple[re.Match[str] | None, dict[int, str]]:
    """Return a row's word for a total and its numbers by column, if it has nothing else."""
    if not filled or not (label := _LABEL.fullmatch(filled[first := min(filled)])):
        return None, {}
    numbers = {index: cell for index, cell in filled.items() if index != first}
    is_numeric = all(_NUMBER.fullmatch(cell) or _FORMULA.fullmatch(cell) for cell in numbers.values())
    return (label, numbers) if is_numeric else (None, {})


def _read_number(number: str, mark: str) -> float:
    try:
        return float(number.translate(_WITH_POINT if mark == "." else _WITH_COMMA))
    except ValueError:
        return 0  # A spreadsheet's sum skips text too.


def _shown(record: Record) -> str:
    return repr(" ".join(filter(None, record[1]))[:60])
