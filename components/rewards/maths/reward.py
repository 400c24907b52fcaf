"""The maths reward, which is 1 for a final answer that equals the row's.

Numbers are compared here, and algebra by math-verify.
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache, partial
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import verify
from math_verify.grader import should_treat_as_complex

from pawl.components.records import Grade
from pawl.components.rewards.base import Attempt, RewardFunction
from pawl.components.rewards.maths.expected_answer import Expected, read_expected
from pawl.components.rewards.maths.final_answer import stated_answer
from pawl.components.rewards.maths.numerals import doubtful_numbers, may_be_grouped
from pawl.components.rewards.maths.parts import AnswerPart, answer_parts, members
from pawl.components.rewards.maths.units import DEGREE, PERCENT, SCALES, conversion
from pawl.components.rewards.maths.verifiers import VERIFIERS
from pawl.components.rows.columns import Columns
from pawl.components.rows.shapes import find_answer

# The normaliser's removal of units is off, since it would also turn 4t into 4 and 2ab into 2.
_NORMALISATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=True, boxed="none")
_DIGITS = 60  # Irrational numbers must agree to this many digits.
_DECIMAL = re.compile(
    r"([-+]?)\s*(\d{1,999}\.?\d{0,999}|\.\d{1,999})"
    r"(?:[eE]([-+]?\d{1,4})|\s*(?:\\times|\\cdot|\*)\s*10\s*\^\s*\{\s*([-+]?\d{1,4})\s*\})?"
)
_INNER_DECIMAL = re.compile(r"(?<![\d.])(?:\d*\.\d+|\d+(?=E[-+]?\d|e-?\d))(?:[eE][-+]?\d{1,4}(?!\d))?")
_REPEATING = re.compile(r"(?<!\d)(\d*)\.(\d*)\\(?:overline|bar)\s*(?:\{(\d+)\}|(\d))")
_MIXED_NUMBER = re.compile(r"(?<![\w^.])(\d+)\s*(\\frac\s*\{\d+\}\s*\{\d+\})")
_NUMBERS_IN_A_ROW = re.compile(r"(?<![\w^._])[\d.]+\s+\d")
_ANGLE = re.compile(r"(\\(?:sin|cos|tan|cot|sec|csc)\s*\(?)\s*([\d.]+)\s*°")
_LIST_COMMA = re.compile(r"(?<=\d),(?=[1-9])")
_CLOCK = re.compile(r"0?(\d\d?:[0-5]\d)")
_WORDS = re.compile(r"(?=.*[aeiouAEIOU])[^\W\d_]{2,}(?:[ '-]+[^\W\d_]+)*")


class MathReward(RewardFunction):
    def __init__(self, columns: Mapping[str, Columns]) -> None:
        """`columns` has the column names of each dataset, by its key within `data`."""
        self._columns = columns
        _is_right(Expected("1", "."), "2/2", "")  # Loads the grammar, which would otherwise count against a deadline.

    def grade_one(self, attempt: Attempt) -> Grade:
        expected = read_expected(attempt.row, self._columns[attempt.source])
        return Grade(float(_is_right(expected, attempt.answer_part, attempt.prompt)))


class PublishedMathReward(RewardFunction):
    """One of the `VERIFIERS`. It gets the whole reply, and the row's answer as it is stored or as it follows `####`."""

    def __init__(self, columns: Mapping[str, Columns], verifier: str) -> None:
        self._columns, self._verify = columns, VERIFIERS[verifier]
        self._verify("1", r"\boxed{2/2}")  # Loads any grammar, as above.

    def grade_one(self, attempt: Attempt) -> Grade:
        _, stored = find_answer(attempt.row, self._columns[attempt.source])
        return self._verify(str(stored).rpartition("####")[2].strip(), attempt.completion)


def _is_right(expected: Expected, reply: str, question: str) -> bool:
    given = stated_answer(reply)
    if given is None or given == expected.text:
        return given is not None
    if _matches(expected, given):
        return True
    # A question may ask how many millions, or count in dozens without saying so.
    scales = [word for word in SCALES if word in given and (word in question or word == "dozen")]
    if scales and _matches(expected, given.replace(scales[0], "")):
        return True
    # The parts of an answer may stand apart, each at the end of its own working.
    lacks_parts = len(answer_parts(given, expected.mark)) < len(answer_parts(expected.text, expected.mark))
    return lacks_parts and _matches(expected, stated_answer(reply, gather=True) or "")


def _matches(expected: Expected, given: str) -> bool:
    """Return whether a reading of the given answer is right. A model does not know how the file writes its numbers."""
    wanted, found = answer_parts(expected.text, expected.mark), answer_parts(given, ".")
    if _same_answer(wanted, found):
        return True
    doubtful = doubtful_numbers(given)
    may_have_comma = doubtful and (expected.mark == "," or not any(map(may_be_grouped, doubtful)))
    if may_have_comma and _same_answer(wanted, answer_parts(given, ",")):
        return True
    # "120,240" is a list if the other side is one.
    if len(wanted) > len(found):
        found = answer_parts(_LIST_COMMA.sub(", ", given), ".")
    elif len(found) > len(wanted) and expected.mark == ".":
        wanted = answer_parts(_LIST_COMMA.sub(", ", expected.text), ".")
    else:
        return False
    return len(wanted) == len(found) and _same_answer(wanted, found)


def _same_answer(expected: Sequence[AnswerPart], given: Sequence[AnswerPart]) -> bool:
    """Return whether the given answer has every part of the expected one, and no other."""
    if not expected or not given:
        return False
    if len(expected) == len(given):
        return _same_parts(expected, given) or (_restates(expected) and _restates([expected[0], *given]))
    if len(given) == 1:
        if inside := members(given[0].value):
            return inside[0] in ("()", "[]") and _in_order(expected, inside[1])
        return _same_letters(expected, given) or (_restates(expected) and _same_part(expected[0], given[0]))
    if len(expected) == 1:
        brackets, items = members(expected[0].value) or ("", ())
        # Two values in square brackets may be a closed interval, for which its two ends are a wrong answer.
        is_list = brackets == "()" or (brackets == "[]" and len(items) > 2)
        if (is_list and _in_order(items, _by_label(given))) or _same_letters(expected, given):
            return True
        is_right = partial(_same_part, expected[0])
        is_one_value = all(is_right(part) or _rounds(part, expected[0]) for part in given) or _restates(given)
        return is_one_value and any(map(is_right, given))
    return False


def _restates(parts: Sequence[AnswerPart]) -> bool:
    """Return whether the parts are one value in several spellings, such as 1/2 and 0.5."""
    first, *others = parts
    is_respelled = any(part.value != first.value for part in others)
    return is_respelled and all(_same_part(first, part) for part in others)


def _same_parts(expected: Sequence[AnswerPart], given: Sequence[AnswerPart]) -> bool:
    names = {_name(part) for part in expected}
    if len(names) > 1 and "" not in names:  # Each value has its own meaning, so it needs its label or its position.
        if {_name(part) for part in given} != names:
            return _in_order(expected, given)
        by_name = ([[x for x in side if _name(x) == name] for side in (expected, given)] for name in names)
        return all(_in_any_order(*sides) for sides in by_name)
    return _in_any_order(expected, given)


def _in_any_order(expected: Sequence[AnswerPart], given: Sequence[AnswerPart]) -> bool:
    left = list(given)
    for part in expected:
        match = part if part in left else next((other for other in left if _same_part(part, other)), None)
        if match is None:
            return False
        left.remove(match)
    return not left


def _in_order(expected: Sequence[AnswerPart], given: Sequence[AnswerPart]) -> bool:
    return len(expected) == len(given) and all(map(_same_part, expected, given))


def _name(part: AnswerPart) -> str:
    """Return the label without its number, since the roots x_1 and x_2 may come in either order."""
    return re.sub(r"_\d$", "", part.label)


def _by_label(parts: Sequence[AnswerPart]) -> Sequence[AnswerPart]:
    return sorted(parts, key=_name) if {part.label for part in parts} <= set("abcxyz") else parts


def _same_letters(*sides: Sequence[AnswerPart]) -> bool:
    """Return whether both sides make the same choices, as `ABD` and `A, B, D` do."""
    letters, others = ("".join(sorted("".join(part.value for part in side))) for side in sides)
    return letters == others and re.fullmatch("[A-E]+", letters) is not None


def _same_part(expected: AnswerPart, given: AnswerPart) -> bool:
    if expected.choice and given.choice:
        return expected.choice == given.choice
    if expected.whole == given.whole:  # Even if only one side shows that its last word is a unit.
        return True
    if expected.sense and given.sense and expected.sense != given.sense:
        return False
    is_other_variable = len(expected.label) == len(given.label) == 1 and expected.label.lower() != given.label.lower()
    if not is_other_variable and any(_same_value(expected.value, given.value, x) for x in _factors(expected, given)):
        return True
    # What looked like a label or a unit may be algebra: y = 2x equals 2x - y = 0, and 2 m equals m + m.
    both_equations = "=" in expected.whole and "=" in given.whole
    unitless = [part.value for part in (expected, given) if not part.unit]
    may_be_algebra = both_equations or (len(unitless) == 1 and re.search("[a-z]", unitless[0]) is not None)
    return may_be_algebra and _same_value(expected.whole, given.whole, Fraction(1))


def _factors(expected: AnswerPart, given: AnswerPart) -> list[Any]:
    """Return each number by which the given value may be multiplied to be in the expected one's unit."""
    factor = conversion(given.unit, expected.unit)
    factors: list[Any] = [] if factor is None else [factor]
    for one, other, power in ((given, expected, 1), (expected, given, -1)):
        if one.unit == PERCENT and not other.unit:
            factors.append(Fraction(1, 100) ** power)
        if one.unit == DEGREE and not other.unit and r"\pi" in other.value:
            factors.append((sympy.pi / 180) ** power)
    return factors


def _same_value(expected: str, given: str, factor: Any) -> bool:
    written = _decimal(expected), _decimal(given)
    tolerance = max(_slack(written[0]), _slack(written[1]) * factor)
    if written[0] is not None and written[1] is not None:
        return _close(Fraction(written[0]), Fraction(written[1]) * factor, tolerance)
    if factor == 1 and (verdict := _same_text(expected, given)) is not None:
        return verdict
    inside, other = members(expected), members(given)
    if inside and other:
        return inside[0] == other[0] and (_in_any_order if inside[0] == r"\{\}" else _in_order)(inside[1], other[1])
    first, second = _parse(expected), _parse(given)
    if first is None or second is None:
        return False
    if (values := (_number(first), _number(second)))[0] is not None and values[1] is not None:
        return _close(values[0], values[1] * factor, tolerance)
    if factor != 1 and not isinstance(second, sympy.Expr):
        return False
    second = second if factor == 1 else second * factor
    return verify(first, second, numeric_precision=_DIGITS, allow_set_relation_comp=True, timeout_seconds=None)


def _same_text(expected: str, given: str) -> bool | None:
    """Return the verdict if the spelling decides it."""
    if _NUMBERS_IN_A_ROW.search(expected) or _NUMBERS_IN_A_ROW.search(given):
        return expected.split() == given.split()  # The parser would add them up, so that "9 9" passed for 18.
    if "".join(expected.casefold().split()) == "".join(given.casefold().split()):
        return True
    if _WORDS.fullmatch(expected) and _WORDS.fullmatch(given):  # As algebra, "no" is n times o and so equals "on".
        return False
    if (time := _CLOCK.fullmatch(expected)) and (other := _CLOCK.fullmatch(given)):  # As ratios, 1:10 equals 2:20.
        return time[1] == other[1]
    return None


def _decimal(value: str) -> Decimal | None:
    found = _DECIMAL.fullmatch(value)
    return Decimal(f"{found[1]}{found[2]}e{found[3] or found[4] or 0}") if found else None


def _slack(number: Decimal | None) -> Fraction:
    """Return how far a decimal may be from the value that it stands for.

    One with six decimal places and five significant digits is taken to be rounded. Any shorter one is exact.
    """
    if number is None:
        return Fraction(0)
    _, digits, exponent = number.as_tuple()
    if int(exponent) > -6 or len(digits) < 5:
        return Fraction(0)
    size = abs(Fraction(number))
    noise = max(size / 10**14, min(size, Fraction(1)) / 10**7) if len(digits) >= 15 else Fraction(0)  # Float error.
    return max(Fraction(10) ** int(exponent) / 2, noise)


def _rounds(given: AnswerPart, expected: AnswerPart) -> bool:
    """Return whether a decimal is the expected number rounded, as in "1/3, or 0.33"."""
    written = _decimal(given.value)
    if written is None or (places := -int(written.as_tuple().exponent)) < 2 or _decimal(expected.value) is not None:
        return False
    exact = _number(_parse(expected.value))
    return exact is not None and _close(exact, Fraction(written), Fraction(1, 2 * 10**places))


def _close(first: Any, second: Any, tolerance: Any) -> bool:
    if all(isinstance(x, Fraction | sympy.Rational) for x in (first, second)):
        return bool(abs(first - second) <= tolerance)
    if first == 0 or second == 0:  # A relative tolerance means nothing beside 0.
        return bool(sympy.sympify(first - second).equals(0))
    first, second, tolerance = (sympy.N(x, _DIGITS + 10) for x in (first, second, tolerance))
    return bool(abs(first - second) <= max(tolerance, abs(first) / sympy.Integer(10) ** _DIGITS))


def _number(parsed: Any) -> Any:
    """Return the value of an expression that is a finite number, and otherwise None."""
    if not isinstance(parsed, sympy.Expr) or not parsed.is_number:
        return None
    try:
        value = parsed.doit()
        return value if value.is_Rational or all(x.is_Float or x == 0 for x in value.evalf().as_real_imag()) else None
    except (ArithmeticError, TypeError, ValueError):
        return None


@lru_cache(maxsize=1024)
def _parse(value: str) -> Any:
    """Return the sympy expression, or None. Decimals become fractions, which math-verify does not round."""
    if (number := _decimal(value)) is not None:
        return sympy.Rational(Fraction(number))
    value = _MIXED_NUMBER.sub(r"(\1+\2)", value)
    try:
        value = _ANGLE.sub(r"\1(\\frac{\2\\pi}{180})", value).replace("°", r"^{\circ}")
        value = _REPEATING.sub(_repeating_fraction, value)
        value = _INNER_DECIMAL.sub(lambda found: _latex(Fraction(found[0])), value)
        latex = normalize_latex(value, _NORMALISATION)
        parsed = latex2sympy(latex, is_real=not should_treat_as_complex(latex), normalization_config=None)
    except Exception:  # The parser raises plain `Exception`s for text that is no formula.
        return None
    symbols = parsed.free_symbols if isinstance(parsed, sympy.Expr) else ()
    return parsed.xreplace(dict.fromkeys(symbols, sympy.I)) if list(map(str, symbols)) == ["i"] else parsed


def _repeating_fraction(found: re.Match[str]) -> str:
    period = found[3] or found[4]
    rest = Fraction(int(period), (10 ** len(period) - 1) * 10 ** len(found[2]))
    return _latex(Fraction(f"0{found[1]}.{found[2]}0") + rest)


def _latex(number: Fraction) -> str:
    return rf"(\frac{{{number.numerator}}}{{{number.denominator}}})"
