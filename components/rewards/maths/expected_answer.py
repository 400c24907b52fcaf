"""A reader for the answer that a row expects of the maths reward."""

import ast
import math
import re
from decimal import Decimal
from typing import Any, NamedTuple

from pawl.components.errors import RowError
from pawl.components.records import Row
from pawl.components.rewards.maths.final_answer import FORMULA, marks_its_answer, stated_answer, without_delimiters
from pawl.components.rewards.maths.numerals import DecimalMark, doubtful_numbers, plain_spelling
from pawl.components.rewards.reasoning import answer_part
from pawl.components.rows.columns import Columns
from pawl.components.rows.shapes import find_answer

# `settle_decimal_marks` adds this column where the mark is not the point.
MARK_COLUMN = "_decimal_mark"
UNSETTLED = "unsettled"

_QUOTED_LIST = re.compile(r"""\[\s*(["']).*\1\s*\]|\[\s*(?:-?[\d.]+)?\s*\]""", re.DOTALL)
_PROSE = re.compile(
    r"(?i)\b(?:is|are|was|were|has|have|had|so|thus|therefore|hence|gets?|gives?|equals|will|we|she|he|they|it)\b"
    r"|^[a-z]{2,} .*[.!]$|[a-z]{2}\.\s+[a-z]+ |^[^\x00-\u03ff]{3}"
)
_CONDITION = re.compile(r"(?s)\b(?:for (?:all|any|every|some)|where)\b.*")
_PLACEHOLDER = re.compile(r"(?i)n/a|nan|null|proof|notfound|todo|tbd|#[a-z/0]+[!?]?|[\W_]*")
_LONGEST_WORDING = 12  # Words, in an answer without a number or a formula.


class Expected(NamedTuple):
    """A row's final answer, with the decimal mark by which to read its numbers."""

    text: str
    mark: DecimalMark


def read_expected(row: Row, columns: Columns) -> Expected:
    """Return the row's final answer, or raise if no completion could be graded against it."""
    key, value = find_answer(row, columns)
    texts, mark = final_answers(key, value), row.get(MARK_COLUMN)
    if mark == UNSETTLED:
        raise RowError(_ambiguity(key, next(number for text in texts for number in doubtful_numbers(text))))
    return Expected("; ".join(texts), "," if mark == "," else ".")


def final_answers(key: str, value: Any) -> list[str]:
    """Return the final answer in a column's value, or in each item of a list."""
    if isinstance(value, str) and _QUOTED_LIST.fullmatch(value.strip()):  # A list that went through a CSV file.
        value = _unquoted(value.strip())
    return [_final_answer(key, item) for item in (value if isinstance(value, list) and value else [value])]


def _unquoted(text: str) -> Any:
    # Lists that Python or JSON wrote have doubled backslashes. Where they are single, `\f` begins `\frac`.
    try:
        return ast.literal_eval(re.sub(r"""\\(\\|['"]|u[0-9a-f]{4})?""", lambda x: x[0] if x[1] else r"\\", text))
    except (SyntaxError, ValueError):
        return text


def _final_answer(key: str, value: Any) -> str:
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        number = format(Decimal(str(value)), "f")
        return f"{number}0" if doubtful_numbers(number) else number  # With a fourth place, 1.125 cannot be 1125.
    if isinstance(value, list) and value:  # A point, in a list of points.
        items = [_final_answer(key, item) for item in value]
        return f"({', '.join(items)})" if len(items) > 1 else items[0]
    if not isinstance(value, str) or not value.strip():
        raise RowError(f"{key!r} must be a number, text that is not empty, or a list of those, not {value!r:.60}")
    if value.isascii() and value.isdigit():
        return value
    answer = _stated(answer_part(value))
    if not answer or not _can_be_matched(answer):
        raise RowError(f"{key!r} holds no final answer that a completion could be compared with: {value!r:.60}")
    return answer


def _stated(text: str) -> str | None:
    """Take a bare answer, such as `1 and 3` or `4 cm^2`, whole. In a worked solution, find the final answer."""
    if marks_its_answer(text):
        return stated_answer(text, gather="box" in text)
    text = plain_spelling(text).strip()
    words = _CONDITION.sub("", re.sub(r"\\text[a-z]*\s*\{[^{}]*\}", "", FORMULA.sub("0", text)))
    is_working = "\n" in words and ("=" in words or re.search(r"[A-Za-z]{3,} [A-Za-z]{3,}", words))
    if is_working or (_PROSE.search(words) and re.search(r"\d", words)):
        return stated_answer(text)
    return without_delimiters(text).strip().removesuffix(".").strip()


def _can_be_matched(answer: str) -> bool:
    braces = re.sub(r"\\[{}]", "", answer)
    is_essay = len(answer.split()) > _LONGEST_WORDING and not re.search(r"[\d\\=]", answer)
    is_symbol = answer in ("<", ">", "=", r"\{\}")
    is_empty = not is_symbol and _PLACEHOLDER.fullmatch(re.sub(r"\\(?:boxed|text)\b", "", answer))
    return not (is_essay or is_empty or braces.count("{") != braces.count("}"))


def _ambiguity(key: str, number: str) -> str:
    whole, fraction = re.split(r"\{,\}|[.,]", number)
    if len(fraction) == 3:
        other, decimal = whole + fraction, f"{whole}.{fraction}0"
    else:
        other, decimal = f"the two answers {whole} and {fraction}", f"{whole}.{fraction}"
    spelling = other if len(fraction) == 3 else f'"{whole}, {fraction}"'
    return (
        f"{number} in {key!r} is ambiguous: it could be {decimal} or {other}, and the file's other answers do not "
        f"settle whether its decimal mark is a point or a comma. Write {decimal} or {spelling}."
    )
