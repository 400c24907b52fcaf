"""Finding the final answer in a completion or a worked solution."""

import re
from collections.abc import Iterator

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(.*)")
_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_PHRASE = re.compile(r"(?i:\banswer\b[* \t]*(?:is\b|:|=))|(?:^|(?<=[.!?] ))[* \t]*A:", re.MULTILINE)
_VERDICTS = {"correct", "incorrect", "right", "wrong", "valid", "clear", "unclear", "unknown", "helpful"}
_DELIMITED = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$([^$\s](?:[^$]*?[^$\s\\])?)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln|exp"
_WORD = re.compile(rf"(?<![\\A-Za-z{{])(?!(?:{_FUNCTIONS})\b)[A-Za-z]{{2,}}|(?<=\d) a(?= [a-z])")
_HEDGE = re.compile(r"\s*or\s+(?:maybe\s+|perhaps\s+)?[-$]*\d")
_TEXT_COMMAND = re.compile(r"\\(?:text|mathrm|textbf)\s*\{[^{}]*\}")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<!\w)(?=\.\d))(?:\.\d+)?(?:/\d+)?")


def final_answer(text: str) -> str | None:
    """The last answer of the most explicit kind in the text; failing that, its last number or formula."""
    text = text.rpartition("</think>")[2].replace("\N{MINUS SIGN}", "-").strip()
    for candidates in (_boxed(text), _after_hashes(text), map(_value, _TAGS.findall(text)), _after_phrases(text)):
        found = [candidate for candidate in candidates if candidate is not None]
        if found:
            return found[-1] or None
    if "\n" not in text and not _has_words(text):
        return _value(text) or None
    formulas = list(_DELIMITED.finditer(text))
    numbers = list(_NUMBER.finditer(text))
    if formulas and (not numbers or numbers[-1].start() < formulas[-1].end()):
        return _inside(formulas[-1])
    return _clean(numbers[-1].group()) if numbers else _clean(text) or None


def _boxed(text: str) -> Iterator[str]:
    for opening in _BOX.finditer(text):
        depth = 1
        for end in range(opening.end(), len(text)):
            depth += (text[end] == "{") - (text[end] == "}")
            if depth == 0:
                if content := text[opening.end() : end].strip():
                    yield content
                break


def _after_hashes(text: str) -> Iterator[str | None]:
    for match in _HASHES.finditer(text):
        # Markdown headings begin the same way. They have words, and text follows them.
        if match.end() == len(text) or not _has_words(match[1]):
            yield _value(match[1])


def _after_phrases(text: str) -> Iterator[str | None]:
    for match in _PHRASE.finditer(text):
        rest = text[match.end() :].lstrip(":* \t\n")
        formula = _DELIMITED.match(rest)
        sentence = formula.group() if formula else re.split(r"\n|(?<=[.!?])\s", rest, maxsplit=1)[0]
        remainder = rest[len(sentence) :].strip()
        # A long sentence after "A:" with more numbers to come is the start of the working, not the result.
        if not (len(_WORD.findall(sentence)) > 3 and _NUMBER.search(remainder) and "is" not in match.group()):
            yield _value(sentence)


def _value(sentence: str) -> str | None:
    """The value that a sentence states: None if it states none, and empty if it denies one or hedges."""
    formula, digit = _DELIMITED.search(sentence), re.search(r"\d", sentence)
    if formula and (not digit or formula.start() <= digit.start()):
        return _inside(formula)
    if not _has_words(sentence):
        return _clean(sentence) or None
    if not digit:
        return _clean(sentence) if len(sentence.split()) == 1 and _clean(sentence) not in _VERDICTS else None
    start = sentence.rfind("=") + 1 if re.search(r"=\s*[-$]*\d", sentence) and "because" not in sentence else 0
    digit = re.compile(r"\d").search(sentence, start) or digit
    start = max([start, *(word.end() for word in _WORD.finditer(sentence, start, digit.start()))])
    word = _WORD.search(sentence, digit.start())
    end = word.start() if word else len(sentence)
    return "" if _HEDGE.match(sentence, end) or sentence[:start].endswith("not") else _clean(sentence[start:end])


def _has_words(text: str) -> bool:
    return _WORD.search(_TEXT_COMMAND.sub("", text)) is not None


def _inside(formula: re.Match[str]) -> str:
    return next(part for part in formula.groups() if part).strip()


def _clean(text: str) -> str:
    text = re.sub(r"\\?\$|[€£]", "", text).strip()
    return text.lstrip("*`:,\"' ").rstrip("*`.,;:!(\"' ")
