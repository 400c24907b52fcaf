"""The maths rewards of published recipes, for runs that must be comparable with theirs.

Importing this module also sets up math-verify for Pawl's own reward.
"""

import logging
import re
from collections.abc import Callable

from latex2sympy2_extended.antlr_parser import PSParser
from math_verify import ExprExtractionConfig, LatexExtractionConfig, parse, verify

from pawl.components.records import Grade

# math-verify warns that its timeouts are off. They are off because they would report a hang as a wrong answer.
logging.getLogger("math_verify").setLevel(logging.ERROR)
# DVC holds ANTLR at 4.9. The parser's grammar for that version lacks a method, without which 25% is not a number.
if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
    PSParser.AtomContext.FUNC_GAMMA = lambda _: None

_DAPO_TAIL = 300  # The characters at the end of a reply in which the answer is looked for.
_ANSWER_LINE = re.compile(r"(?i)answer\s*:\s*([^\n]+)")
_TAGGED = re.compile(r"<think>.*?</think>\n<answer>.*?</answer>$", re.DOTALL)
# The normalisation of Minerva (Lewkowycz et al., 2022, appendix D), which DAPO uses. The order matters.
_REPLACED = {"an ": "", "a ": "", ".$": "$", r"\$": "", "\\ ": "", " ": "", "mbox": "text", r",\text{and}": ","}
_REPLACED |= {r"\text{and}": ",", r"\text{m}": r"\text{}"}
_UNITS = r"square ways integers dollars mph inches hours km units \ldots sue points feet minutes digits cents degrees"
_UNITS += " cm gm pounds meters meals edges students childrentickets multiples"
_MARKUP = [r"\text{s}", r"\text{.}", "\\text{\ns}", r"\text{}^2", r"\text{}^3", "\\text{\n}", r"\text{}"]
_MARKUP += [r"\mathrm{th}", r"^\circ", r"^{\circ}", r"\;", r",\!", "{,}", '"', r"\dots"]
_REPLACED |= dict.fromkeys([*_UNITS.split(), *_MARKUP], "")
_REWRITTEN = {
    r".*?\$(.*?)\$.*": r"$\1$",
    **{rf"\\{command}\{{(.*?)\}}": r"\1" for command in ("text", "textbf", "overline")},
    r"\\boxed\{(.*)\}": r"\1",
    r"frac([^{])(.)": r"frac{\1}{\2}",
    r"sqrt([^{])": r"sqrt{\1}",
    r"\$": "",
}


def by_math_verify(expected: str, reply: str) -> Grade:
    """Give 1 if Math-Verify finds the expected value in the reply. The grader's deadline replaces its timeouts."""
    wanted = parse(rf"\boxed{{{expected}}}", [LatexExtractionConfig()], parsing_timeout=None)
    found = parse(reply, [ExprExtractionConfig(), LatexExtractionConfig()], parsing_timeout=None)
    return Grade(float(verify(wanted, found, timeout_seconds=None)))


def by_dapo(expected: str, reply: str) -> Grade:
    """Give 1 if the reply's last `Answer:` line spells the expected answer."""
    lines = _ANSWER_LINE.findall(reply[-_DAPO_TAIL:])
    return Grade(float(bool(lines) and _minerva_form(lines[-1]) == _minerva_form(expected)))


def by_answer_tags(expected: str, reply: str) -> Grade:
    """Give GDPO's three rewards: the text in `<answer>` is the expected one, it is digits, and the form is right."""
    answer = reply.rpartition("<answer>")[2].partition("</answer>")[0].strip()
    has_form = bool(_TAGGED.match(reply)) and reply.count("<answer>") == reply.count("</answer>") == 1
    parts = {"correctness": float(answer == expected), "integer": float(answer.isdigit()), "format": float(has_form)}
    return Grade(sum(parts.values()), parts)


def _minerva_form(answer: str) -> str:
    answer = answer.rpartition("=")[2]
    for old, new in _REPLACED.items():
        answer = answer.replace(old, new)
    for pattern, replacement in _REWRITTEN.items():
        answer = re.sub(pattern, replacement, answer)
    return digits if (digits := answer.replace(",", "")).isdigit() else answer.strip()


VERIFIERS: dict[str, Callable[[str, str], Grade]] = {
    "math_verify": by_math_verify,
    "dapo": by_dapo,
    "answer_tags": by_answer_tags,
}
