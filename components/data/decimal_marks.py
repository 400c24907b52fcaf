"""Inference of what `3,5` and `1.200` mean in a file of maths problems, from its other answers and its delimiter."""

import re
from collections import Counter
from enum import IntEnum
from functools import partial

import numpy as np

from pawl.components.records import Row
from pawl.components.rewards.maths.expected_answer import MARK_COLUMN, UNSETTLED, final_answers
from pawl.components.rewards.maths.numerals import doubtful_numbers, evident_marks, may_be_grouped
from pawl.components.rows.columns import Columns
from pawl.components.rows.row_store import Table, cached_scan
from pawl.components.rows.shapes import find_answer

_MAJORITY = 4  # How many times as often one mark must occur as the other, as large datasets have exceptions.
_LIST_COMMA = re.compile(r"(?<!\d),|,(?!\d)|\d,\d+,\d|[(\[{]-?\d+,\d+\\?[)\]}]")


class _Clue(IntEnum):
    """What an answer shows of its file's way of writing numbers."""

    NOTHING = 0
    POINT = 1  # 2.5
    COMMA = 2  # 1.200,5
    LIST = 3  # (1, 2)
    PAIR_OR_DECIMAL = 4  # 3,5
    ROUND_THOUSANDS = 5  # 1.200, whose last 0 would be needless in a decimal.
    THREE_PLACES = 6  # 3.142 or 1,200, which are read as in English unless the file says otherwise.


_COLUMNS: tuple[Row, ...] = ({}, {MARK_COLUMN: ","}, {MARK_COLUMN: UNSETTLED})


def settle_decimal_marks(table: Table, columns: Columns) -> None:
    """Add `MARK_COLUMN` to the rows of files with decimal commas, and to rows whose answer stays ambiguous."""
    clues = cached_scan(
        len(table),
        lambda: ("decimal marks", table.text_digest, repr(columns)),
        lambda: np.fromiter((_clue(row, columns) for row in table), np.int8, len(table)),
    )
    verdicts = np.concatenate([_verdicts(clues[rows.start : rows.stop], x.delimiter) for x, rows in table.spans()])
    if verdicts.any():
        table.add_columns(partial(_columns_of, verdicts))


def _columns_of(verdicts: np.ndarray, index: int) -> Row:
    return _COLUMNS[verdicts[index]]


def _verdicts(clues: np.ndarray, delimiter: str | None) -> np.ndarray:
    """Return an index into `_COLUMNS` for each row of one file."""
    counts = Counter(clues.tolist())
    points, commas = counts[_Clue.POINT], counts[_Clue.COMMA]
    if delimiter == ";":  # Spreadsheets choose it where the comma is the decimal mark.
        commas += counts[_Clue.PAIR_OR_DECIMAL] + (not points)
    if commas and commas >= _MAJORITY * points:
        return np.ones(len(clues), np.int8)
    is_mixed = points < _MAJORITY * commas
    unsettled = {
        _Clue.PAIR_OR_DECIMAL: is_mixed or not (points or counts[_Clue.LIST]),
        _Clue.ROUND_THOUSANDS: is_mixed or not (points or delimiter == ","),
        _Clue.THREE_PLACES: is_mixed,
    }
    return np.isin(clues, [clue for clue in unsettled if unsettled[clue]]).astype(np.int8) * 2


def _clue(row: Row, columns: Columns) -> _Clue:
    try:
        key, value = find_answer(row, columns)
        if isinstance(value, int | float):  # JSON has one way to write a number, whatever the file's text does.
            return _Clue.NOTHING
        answer = "; ".join(final_answers(key, value))
    except ValueError:
        return _Clue.NOTHING  # The dataset scan reports the error.
    if marks := evident_marks(answer):
        return _Clue.POINT if "." in marks else _Clue.COMMA
    doubtful = doubtful_numbers(answer)
    if not doubtful:
        return _Clue.LIST if _LIST_COMMA.search(answer) else _Clue.NOTHING
    if not may_be_grouped(doubtful[0]):
        return _Clue.PAIR_OR_DECIMAL
    return _Clue.ROUND_THOUSANDS if "." in doubtful[0] and doubtful[0].endswith("0") else _Clue.THREE_PLACES
