"""Reward 1 for a final answer that equals the row's, as math-verify judges equality."""

import logging
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from latex2sympy2_extended.antlr_parser import PSParser
from math_verify import LatexExtractionConfig, parse, verify

from pawl.components.data.columns import Columns
from pawl.components.data.shapes import read_answer
from pawl.components.environments.base import Attempt
from pawl.components.environments.final_answer import expected_answer, final_answer
from pawl.components.records import Grade

# Its own time-outs are off, and it warns of that: they would pass a hang off as a wrong answer.
logging.getLogger("math_verify").setLevel(logging.ERROR)
# DVC holds ANTLR at 4.9. The parser's grammar for that version lacks a method, without which 25% is not a number.
if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
    PSParser.AtomContext.FUNC_GAMMA = lambda _: None

_THOUSANDS_GAP = re.compile(r"(?<=\d) (?=\d{3}(?!\d))")
_MIXED_NUMBER = re.compile(r"(?<![\w^.])(\d+) (\d+/\d+)")
_NUMBERS_IN_A_ROW = re.compile(r"(?<![\w^.])[\d.]+\s+\d")
_WORKED_SUM = re.compile(r"[^A-Za-z<>]+=[^A-Za-z=]+")


class MathEnvironment:
    batched = False

    def __init__(self, columns: Mapping[str, Columns]) -> None:
        """`columns` has those of each dataset, by its place in the recipe."""
        self._columns = columns
        _equal("1", "2/2")  # Loads the grammar now, which would otherwise count against the first deadline.

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        return [self._grade(attempt) for attempt in attempts]

    def _grade(self, attempt: Attempt) -> Grade:
        answer = read_answer(attempt.row, self._columns[attempt.source])
        expected, given = expected_answer(answer), final_answer(attempt.completion)
        if expected is None:
            return Grade(error="the row's answer holds no final answer")
        return Grade(float(given is not None and _equal(expected, given)))


def _equal(expected: str, given: str) -> bool:
    if expected.casefold() == given.casefold():
        return True
    if expected.isalpha() and given.isalpha():  # As algebra, "no" is n times o and so equals "on".
        return False
    return verify(_parse(expected), _parse(given), timeout_seconds=None)


@lru_cache(maxsize=1024)
def _parse(answer: str) -> list[Any]:
    answer = _MIXED_NUMBER.sub(r"(\1+\2)", _THOUSANDS_GAP.sub("", answer))
    if _NUMBERS_IN_A_ROW.search(answer):  # math-verify would add them up, so that "9 9" passed for 18.
        return []
    if _WORKED_SUM.fullmatch(answer):
        answer = answer.rpartition("=")[2]
    return parse(f"\\boxed{{{answer}}}", [LatexExtractionConfig(boxed_match_priority=0)], parsing_timeout=None)
