"""Finding the final answer in a completion or a worked solution."""

import re
from collections.abc import Iterator

from pawl.components.data.messages import after_reasoning

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_HASHES = re.compile(r"(?<!#)####(?!#)[ \t]*(.*)")
_TAGS = re.compile(r"<answer>(.*?)</answer>", re.DOTALL)
_PHRASE = re.compile(r"(?i:\banswer\b[* \t]*(?:is\b|:|=))|(?:^|(?<=[.!?] ))[* \t]*A:", re.MULTILINE)
_VERDICTS = {"correct", "incorrect", "right", "wrong", "valid", "clear", "unclear", "unknown", "helpful"}
_DELIMITED = re.compile(r"\$\$(.+?)\$\$|(?<!\\)\$([^$\s](?:[^$]*?[^$\s\\])?)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.S)
_FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln|exp"
_WORD = re.compile(rf"(?<![\\\w{{])(?!(?:{_FUNCTIONS})\b)[A-Za-z]{{2,}}|(?<=\d) a(?= [a-z])")
_QUALIFIER = re.compile(r"^(?:(?:about|approximately|exactly|therefore|thus|then|indeed),? )+")
_ASIDE = re.compile(r"(?<=\d) \(")
_HEDGE = re.compile(r"\s*or\s+(?:maybe\s+|perhaps\s+)?[-$]*\d")
_TEXT_COMMAND = re.compile(r"\\(?:text|mathrm|textbf)\s*\{[^{}]*\}")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<!\w)(?=\.\d))(?:\.\d+)?(?:/\d+)?")
_COUNT = re.compile(rf"{_NUMBER.pattern} [A-Za-z]+\.?")
_CURRENCY = re.compile(r"\\?\$|[€£]")


def expected_answer(text: str) -> str | None:
    """As `final_answer`, but a dataset's bare answer, such as `1 and 3` or `4 cm^2`, is taken whole."""
    text = text.strip()
    is_prose = "\n" in text or len(_WORD.findall(_TEXT_COMMAND.sub("", text))) > 1 or _COUNT.fullmatch(text)
    if is_prose or any(marker.search(text) for marker in (_BOX, _HASHES, _TAGS, _PHRASE, _DELIMITED)):
        return final_answer(text)
    return _CURRENCY.sub("", text).removesuffix(".")


def final_answer(text: str) -> str | None:
    """The last answer of the most explicit kind in the text; failing that, its last number or formula."""
    text = after_reasoning(text).replace("\N{MINUS SIGN}", "-").strip()
    for candidates in (_boxed(text), _after_hashes(text), map(_value, _TAGS.findall(text)), _after_phrases(text)):
        found = [candidate for candidate in candidates if candidate is not None]
        if found:
            return found[-1] or None
    if "\n" not in text and not _has_words(text):
        return _value(text) or None
    return _last_value(text) or _clean(text) or None


def _last_value(text: str) -> str | None:
    formulas, numbers = list(_DELIMITED.finditer(text)), list(_NUMBER.finditer(text))
    if formulas and (not numbers or numbers[-1].start() < formulas[-1].end()):
        return _inside(formulas[-1])
    return _clean(numbers[-1].group()) if numbers else None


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
        rest = _QUALIFIER.sub("", text[match.end() :].lstrip(":* \t\n"))
        formula = _DELIMITED.match(rest)
        sentence = formula.group() if formula else re.split(r"\n|(?<=[.!?])\s", rest, maxsplit=1)[0]
        # Words after the marker, with more numbers to come, begin the working and do not state the result.
        if not (_WORD.match(sentence) and _NUMBER.search(rest, len(sentence))):
            yield _value(sentence)


def _value(sentence: str) -> str | None:
    """The value that a sentence states: None if it states none, and empty if it denies one or hedges."""
    sentence = sentence.strip()
    if formula := _DELIMITED.match(sentence):
        return _inside(formula)
    plain = _TEXT_COMMAND.sub(lambda command: " " * len(command.group()), sentence)
    end = min([len(sentence), *(found.start() for found in (_WORD.search(plain), _ASIDE.search(plain)) if found)])
    if end == len(sentence) or re.search(r"\d", sentence[:end]):
        return "" if _HEDGE.match(sentence, end) else _clean(sentence[:end]) or None
    if sentence.startswith("not "):
        return ""
    word = _clean(sentence)
    return _last_value(sentence) or (word if word.isalpha() and word not in _VERDICTS else None)


def _has_words(text: str) -> bool:
    return _WORD.search(_TEXT_COMMAND.sub("", text)) is not None


def _inside(formula: re.Match[str]) -> str:
    return next(part for part in formula.groups() if part).strip()


def _clean(text: str) -> str:
    return _CURRENCY.sub("", text).strip().lstrip("*`:,\"' ").rstrip("*`.,;:!(-\"' ")
