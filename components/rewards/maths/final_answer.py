"""Extraction of the final answer from a completion or a worked solution."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pawl.components.rewards.maths.numerals import NUMERAL, plain_spelling
from pawl.components.rewards.maths.units import SCALES, read_unit
from pawl.components.rewards.reasoning import answer_part

FORMULA = re.compile(
    r"\$\$(.+?)\$\$|(?<!\\)\$(?!\s)((?:\\.|[^$\\])+)(?<!\s)\$(?!\d)|(?<!\\)\$ ((?:\\.|[^$\\\n])+) \$(?! ?\d)"
    r"|\\\((.+?)\\\)|(?<!\\)\\\[(.+?)\\\]",
    re.DOTALL,
)
FUNCTIONS = "sqrt|pi|sin|cos|tan|cot|sec|csc|arcsin|arccos|arctan|log|ln|exp"

_BRACE = re.compile(r"\\(?:boxed|fbox|framebox)\s*\{|\\.|[{}]")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(.*)")
_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_JSON_FIELD = re.compile(r'(?i)"(?:final[ _]?)?answer"\s*:\s*(?:"((?:\\.|[^"\\])*)"|(-?\d[-+.\deE]*))')
_PHRASE = re.compile(
    r"(?i:\banswer\b[* \t]*(?:is\b|:|=)|\banswers\b[* \t]*(?:are\b|:))|答案[是为:]|(?:^|(?<=[.!?] ))[* \t]*A:",
    re.MULTILINE,
)
_VERDICTS = {"correct", "incorrect", "right", "wrong", "valid", "clear", "unclear", "unknown", "helpful"}
_WORD = re.compile(
    rf"(?<![\\\w{{])(?!(?:{FUNCTIONS})\b)[A-Za-z]{{2,}}|(?<=\d) a(?= [a-z])|[\u0400-\u04ff\u3040-\u9fff\uac00-\ud7af]+"
)
_QUALIFIER = re.compile(r"[:* \t\n]*(?:(?:about|approximately|exactly|therefore|thus|then|indeed|either),? )*")
_SENTENCE_END = re.compile(r"\n|(?<=[.!?])\s|\Z")
_ASIDE = re.compile(r"(?<=\d) \(")
_TEXT_COMMAND = re.compile(r"\\(?:text[a-z]*|mathrm|mbox)\s*\{([^{}]*)\}")
_POWER = r"\^(?:\{[-+]?\d+\}|\([-+]?\d+\)|[-+]?\d+)"
_NUMBER = re.compile(
    r"(?:(?<![A-Za-z\d)])-)?(?:(?:\\?\$|[€£])-?)?"
    rf"(?:\\[dt]?frac\{{\d+\}}\{{\d+\}}|\d+ \d+/\d+|\d+(?::\d\d?(?!\d))+|(?:{NUMERAL}|(?<!\w)\.\d+)(?:/\d+)?)"
    rf"(?:[eE][-+]?\d+|\s*(?:[x*]|\\times|\\cdot)\s*10{_POWER}|{_POWER})?"
)
_ITEM = re.compile(rf"(?P<label>(?<![\w\\])[A-Za-z](?:_\w)?\s*=\s*)?(?:{FORMULA.pattern}|{_NUMBER.pattern})", re.DOTALL)
_SCALE = re.compile(rf"(?:\s*(?:{'|'.join(SCALES)})(?![a-z]))*")
_TIME_OF_DAY = re.compile(r"\s*(?i:[ap]\.?m)\b")
_NOISE = r"[\s*$]|\\[()\[\]]"
_OR = re.compile(
    rf"(?i)(?:{_NOISE})*(?:[a-z]+\b)?\s?[,;.(]?\s{{0,2}}\b(?:or|alternatively|maybe|perhaps|possibly)\b"
    r"(?:[\s,*]|\b(?:maybe|perhaps|possibly|else|even|also|it|it's|is|could|might|may|be|about)\b)*"
)
_AND = re.compile(r"\**(?:\s*[a-z]+)??(?:\s*[,;]\s*(?:and\b)?|\s+and\b)[\s*]*")
_LIST_GOES_ON = re.compile(r"\**(?: [a-z]+)?(?:\s*(?:[.,;!\n]|and\b|or\b|\Z))")
_ONLY_JOINS = re.compile(
    rf"(?i)(?:{_NOISE}|[,;.]|\\(?:q?quad|[,; \\])|\b(?:and|or|the)\b|\(\w\)|(?<![\w\\])[a-z](?:_\{{?\w\}}?)?\s*=)*"
)
_OPERATOR = re.compile(r"[-+/]\s*\Z|[\d ]\*\s\Z|\d\*\Z")
_DOUBT = re.compile(r"(?i)\b(?:or|alternatively|maybe|perhaps|possibly)\b")
_CORRECTION = re.compile(r"(?i)\b(?:no[:,.!]|(?:wait|actually|wrong|mistake|rather|instead|incorrect|oops|sorry)\b)")
_CONCLUSION = re.compile(r"(?i)\b(?:so|thus|therefore|hence|final)\b")
_NEARBY = 80  # Characters between two answers, within which a word of doubt relates them.
_CURRENCY = re.compile(r"\\?\$|[€£]")
_NO_ANSWER = ""  # The value of a sentence that denies an answer, as in "the answer is not 5".


class _Stated(NamedTuple):
    start: int
    end: int
    value: str


def final_answer(completion: str) -> str | None:
    """Return the completion's final answer without its currency or unit, to be compared as text."""
    answer = stated_answer(answer_part(completion))
    if answer and (number := _NUMBER.match(answer)) and read_unit(answer, number.end())[1] == len(answer):
        answer = number[0] if answer[number.end() :].startswith(" ") else answer
    return _CURRENCY.sub("", answer or "").strip() or None


def stated_answer(text: str, gather: bool = False) -> str | None:
    """Return the last answer of the most explicit kind in the text, or failing that its last number or formula.

    Answers that stand side by side, as the parts of one or as a hedge, are joined with semicolons. With `gather`, so
    are those that stand apart.
    """
    text = plain_spelling(text).strip()
    for kind in (_boxed, _after_hashes, _in_tags, _in_json, _after_phrases):
        if found := list(kind(text)):
            return _last_run(text, found, gather) or None
    if "\n" not in text and not _has_words(text):
        return _value(text) or None
    return _last_value(text, gather) or _clean(_PHRASE.split(text)[-1]) or None


def marks_its_answer(text: str) -> bool:
    """Return whether the text has a box, hashes, tags or a phrase that announces its answer."""
    markers = (_HASHES, _TAGS, _JSON_FIELD, _PHRASE)
    return any(marker.search(text) for marker in markers) or bool(re.search(r"box(?:ed)?\s*\{", text))


def _has_words(text: str) -> bool:
    """Return whether the text has a word outside `\\text` commands."""
    return _WORD.search(_TEXT_COMMAND.sub("", text)) is not None


def _last_run(text: str, found: Sequence[_Stated], gather: bool) -> str:
    run = [found[-1]]
    for earlier in reversed(found[:-1]):
        gap = _TEXT_COMMAND.sub(r" \1 ", text[earlier.end : run[0].start])
        if not earlier.value or _CORRECTION.search(gap) or not (gather or _sets_side_by_side(gap)):
            break
        run.insert(0, earlier)
    values = [stated.value for stated in run]
    if gather:  # A summary repeats the answers that came before it.
        repeated = {part.strip() for part in re.split("[,;]", values[-1])}
        values = [*(value for value in dict.fromkeys(values[:-1]) if value not in {*repeated, values[-1]}), values[-1]]
    return "; ".join(values) if values[-1] else _NO_ANSWER


def _sets_side_by_side(gap: str) -> bool:
    """Return whether the text between two answers lists them or wavers between them."""
    if len(gap) >= _NEARBY:
        return False
    return bool(_ONLY_JOINS.fullmatch(gap) or (_DOUBT.search(gap) and not _CONCLUSION.search(gap)))


def _boxed(text: str) -> Iterator[_Stated]:
    openings: list[re.Match[str]] = []
    last_start = -1
    for token in _BRACE.finditer(text) if "box" in text else ():
        if token[0].endswith("{") and token[0] != r"\{":
            openings.append(token)
        elif token[0] == "}" and openings and (opening := openings.pop())[0] != "{":
            content = text[opening.end() : token.start()].strip()
            if content and opening.start() > last_start:  # A box around other boxes adds nothing to them.
                last_start, percent = opening.start(), "%" if text.startswith((r"\%", "%"), token.end()) else ""
                yield _Stated(opening.start(), token.end(), content + percent + _further(text, token.end(), _OR))


def _after_hashes(text: str) -> Iterator[_Stated]:
    for match in _HASHES.finditer(text):
        # Markdown headings begin the same way. They have words, and text follows them.
        if (match.end() == len(text) or not _has_words(match[1])) and (value := _value(match[1])) is not None:
            yield _Stated(match.start(), match.end(), value)


def _in_tags(text: str) -> Iterator[_Stated]:
    for match in _TAGS.finditer(text):
        value = _value(match[1]) if _ITEM.search(match[1]) else _clean(match[1]) or None
        if value is not None:
            yield _Stated(match.start(), match.end(), value)


def _in_json(text: str) -> Iterator[_Stated]:
    for match in _JSON_FIELD.finditer(text):
        if (value := _value((match[1] or match[2] or "").replace("\\\\", "\\"))) is not None:
            yield _Stated(match.start(), match.end(), value)


def _after_phrases(text: str) -> Iterator[_Stated]:
    for match in _PHRASE.finditer(text):
        start = _end(_QUALIFIER, text, match.end())
        stop = _SENTENCE_END.search(text, _end(FORMULA, text, start))
        end = stop.start() if stop else len(text)
        sentence = text[start:end]
        # Words after the marker, with more numbers to come, begin the working and do not state the result.
        if not (_WORD.match(sentence) and _NUMBER.search(text, end)) and (value := _value(sentence)) is not None:
            first = _ITEM.search(text, start, end)
            hedge = _further(text, end - sentence.endswith("."), _OR)
            yield _Stated(match.start(), first.end() if first else end, value and value + hedge)


def _value(sentence: str) -> str | None:
    """Return the value that a sentence states, with any that are listed after it. None if it states none."""
    sentence = sentence.strip()
    if formula := FORMULA.match(sentence.lstrip("*")):
        value, end = _item(formula)
        return value + _further(formula.string, end, _OR, _AND)
    plain = sentence
    for pattern in (_TEXT_COMMAND, FORMULA):
        plain = pattern.sub(lambda found: " " * len(found[0]), plain)
    end = min([len(sentence), *(found.start() for found in (_WORD.search(plain), _ASIDE.search(plain)) if found)])
    if end == len(sentence) or re.search(r"\d", sentence[:end]):
        end = len(sentence[:end].rstrip(", "))
        end = max([end, *(_unit_end(sentence, x.end()) for x in _NUMBER.finditer(sentence, 0, end))])
        return _clean(sentence[:end]) + _further(sentence, end, _OR, _AND) or None
    if sentence.startswith("not "):
        return _NO_ANSWER
    word = _clean(sentence)
    return _last_value(sentence, gather=False) or (word if word.isalpha() and word not in _VERDICTS else None)


def _further(text: str, end: int, *links: re.Pattern[str]) -> str:
    """Return the values that these links join to the one that ends at `end`, each after a semicolon."""
    values = ""
    while following := next(filter(None, (_linked(text, end, link) for link in links)), None):
        values, end = f"{values}; {following[0]}", following[1]
    return values


def _linked(text: str, end: int, link: re.Pattern[str]) -> tuple[str, int] | None:
    joint = link.match(text, end)
    found = _ITEM.match(text, joint.end()) if joint else None
    if not found or "box" in found[0]:
        return None
    value, after = _item(found)
    # "18, and 3 are left over" lists nothing.
    return (value, after) if link is _OR or _LIST_GOES_ON.match(text, after) else None


def _last_value(text: str, gather: bool) -> str | None:
    """Return the last number or formula, with those before it that are listed with it."""
    items = list(_ITEM.finditer(text))
    # The 2 of "cm^2" belongs to the number before it.
    if len(items) > 1 and _unit_end(text, items[-2].end()) >= items[-1].end():
        items.pop()
    if not items:
        return None
    later = items.pop()
    value, end = _item(later)
    values, closes_sentence = [value], not text[end:].lstrip("*")[:1].strip(".!\n")
    for item in reversed(items):
        value, end = _item(item)
        is_list = gather or (closes_sentence and (not later["label"] or later["label"] == item["label"]))
        if not any(link.fullmatch(text, end, later.start()) for link in ((_OR, _AND) if is_list else (_OR,))):
            break
        if _OPERATOR.search(text, max(item.start() - 4, 0), item.start()):  # "30 + 160, or 190" works out a sum.
            break
        values.insert(0, value)
        later = item
    return "; ".join(values)


def _item(found: re.Match[str]) -> tuple[str, int]:
    """Return a number or formula with the unit after it, and where that ends."""
    end = _unit_end(found.string, found.end())
    return _clean(found.string[found.start() : end]), end


def _unit_end(text: str, start: int) -> int:
    start = _end(_SCALE, text, start)
    end = read_unit(text, start)[1]
    if "\n" in text[start:end] or text[start:end].strip() in ("A", "$") or text[start:end].endswith("$"):
        return start  # The next sentence or the next price begins there.
    return _end(_TIME_OF_DAY, text, end)


def _end(pattern: re.Pattern[str], text: str, start: int) -> int:
    found = pattern.match(text, start)
    return found.end() if found else start


def without_delimiters(text: str) -> str:
    """Replace the delimiters around each formula with spaces, so that `$3$,$8$` stays two numbers."""
    return FORMULA.sub(lambda formula: f" {next(part for part in formula.groups() if part)} ", text)


def _clean(text: str) -> str:
    return without_delimiters(text).lstrip("*`:,\"' \n").rstrip("*`.,;:!(-\"' \n")
