"""The ways of writing a number: Unicode signs, digit grouping, and the decimal point or comma."""

import re
import unicodedata
from typing import Literal

DecimalMark = Literal[".", ","]

NUMERAL = r"\d+(?:(?:[.,]|\{,\})\d+)*"

_SIGNS = str.maketrans(
    dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{NON-BREAKING HYPHEN}", "-")
    | dict.fromkeys("\N{MIDDLE DOT}\N{DOT OPERATOR}", r"\cdot ")
    | dict.fromkeys("\N{ZERO WIDTH SPACE}\N{WORD JOINER}\N{ZERO WIDTH NO-BREAK SPACE}", "")
    | {"\N{MULTIPLICATION SIGN}": r"\times ", "\N{FRACTION SLASH}": "/", "\N{UNION}": r"\cup "}
    | {"\N{RIGHT SINGLE QUOTATION MARK}": "'", "\N{ARABIC DECIMAL SEPARATOR}": ".", "\N{EM DASH}": " - "}
    | {"÷": "/", "π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≠": r"\ne ", "∈": r"\in "}
    | {"≈": r"\approx ", "∅": r"\emptyset ", "、": ", ", "。": ". ", "或": " or ", "和": " and "}
)
_SUPERSCRIPT = re.compile("[⁺⁻]?[⁰¹²³⁴⁵⁶⁷⁸⁹]+")
_VULGAR_FRACTION = re.compile("(?=[¼-¾⅐-⅞])")
_WIDE_LIST_COMMA = re.compile("\N{FULLWIDTH COMMA}(?!\\d{3}(?!\\d))")
_ROOT = re.compile(r"√\s*(?:\(([^()]*)\)|\{([^{}]*)\}|([\d.]+|[A-Za-z]))")
_FOREIGN_DIGIT = re.compile(r"(?![0-9])\d")
_GAP = r"(?:[ ~'_]|\\[,;:! ] ?|\\thinspace ?)"
# These run over whole completions, and are several times quicker for not beginning with their look-behind.
_SPACED = re.compile(rf"([1-9](?<![\d.,^_/].)\d{{0,2}}(?:{_GAP}\d{{3}})+)(?!\d)(?:,(\d+))?")
_SPACED_DECIMALS = re.compile(rf"\.\d{{3}}(?:(?:{_GAP}\d{{3}}|\\,\d\d?)(?!\d))+")
_TIGHT_COMMA = re.compile(r",(?<=\d,)\\! ?(?=\d)")

_MARKED = re.compile(r"(?<!\d)\d+(?:(?:[.,]|\{,\})\d+)+")
_BRACKETED = re.compile(r"(?:[(\[]|\\\{)[^()\[\];]*?(?:[)\]]|\\\})")
_ENGLISH = re.compile(r"(?:[1-9]\d{0,2}(?:,\d{3})+|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d+)?")  # The second is India's.
_CONTINENTAL = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?")
_EITHER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_ONE_COMMA = re.compile(r"\d+,\d+")
_NO_LIST = re.compile(r"\d+,0\d+|0,\d{3,}")
_MEASURE = re.compile(r"[eE][-+]?\d|\s*(?:\\?%|[€£]|\\times|\\cdot)|\s+(?!or\b|and\b)[A-Za-z]+")


def plain_spelling(text: str) -> str:
    """Rewrite Unicode digits and signs as ASCII and LaTeX, and close the gaps between groups of digits."""
    if not text.isascii():
        # NFKC alone would turn ten squared into 102, and one and a half into 11/2.
        text = _VULGAR_FRACTION.sub(" ", _SUPERSCRIPT.sub(r"^{\g<0>}", text))
        text = unicodedata.normalize("NFKC", _WIDE_LIST_COMMA.sub(", ", text)).translate(_SIGNS)
        text = _ROOT.sub(r"\\sqrt{\1\2\3}", _FOREIGN_DIGIT.sub(lambda digit: str(int(digit[0])), text))
    text = _SPACED_DECIMALS.sub(lambda found: f".{_digits(found[0])}", _TIGHT_COMMA.sub("{,}", text))
    return _SPACED.sub(lambda found: _digits(found[1]) + (f".{found[2]}" if found[2] else ""), text)


def with_decimal_points(text: str, mark: DecimalMark) -> str:
    """Write each number with a decimal point and no grouping. `mark` decides where a number alone cannot."""
    text = _with_spaced_tuples(text)
    return _MARKED.sub(lambda found: _plain_number(found[0], _evident_mark(found) or mark), text)


def evident_marks(text: str) -> set[DecimalMark]:
    """Return the decimal marks of those numbers in the text that can be read in only one way."""
    return {mark for found in _MARKED.finditer(_with_spaced_tuples(text)) if (mark := _evident_mark(found))}


def doubtful_numbers(text: str) -> list[str]:
    """Return the numbers whose value depends on the decimal mark, such as `3,5` and `1.200`."""
    found = _MARKED.finditer(_with_spaced_tuples(text))
    return [x[0] for x in found if not _evident_mark(x) and _plain_number(x[0], ".") != _plain_number(x[0], ",")]


def may_be_grouped(number: str) -> bool:
    """Return whether the number's only mark could be one between thousands."""
    return _EITHER.fullmatch(number.replace("{,}", ",")) is not None


def _evident_mark(found: re.Match[str]) -> DecimalMark | None:
    number = found[0].replace("{,}", ",")
    if may_be_grouped(number):
        return None
    if _CONTINENTAL.fullmatch(number):
        return ","
    if _ONE_COMMA.fullmatch(number):
        is_decimal = number != found[0] or _NO_LIST.fullmatch(number) or _MEASURE.match(found.string, found.end())
        return "," if is_decimal else None
    return "." if number.count(".") == 1 or _ENGLISH.fullmatch(number) else None


def _plain_number(written: str, mark: DecimalMark) -> str:
    number = written.replace("{,}", ",")
    if mark == "," and (_CONTINENTAL.fullmatch(number) or _ONE_COMMA.fullmatch(number)):
        return number.replace(".", "").replace(",", ".")
    return number.replace(",", "") if _ENGLISH.fullmatch(number) else number


def _with_spaced_tuples(text: str) -> str:
    """Mark the commas of `(1,200)` as separators. Those of `(1,5; 2)` and `(1,200, 3)` are left to the numbers."""
    return _BRACKETED.sub(lambda x: x[0] if ", " in x[0] else re.sub(r"(?<!\{),", ", ", x[0]), text)


def _digits(text: str) -> str:
    return re.sub(r"\D", "", text)
