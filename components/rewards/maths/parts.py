"""The splitting of a final answer into its parts, and of each part into a label, a value and a unit."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from pawl.components.rewards.maths.final_answer import FUNCTIONS, without_delimiters
from pawl.components.rewards.maths.numerals import DecimalMark, with_decimal_points
from pawl.components.rewards.maths.units import SCALES, Unit, conversion, read_unit

_TEXT = "\N{UNIT SEPARATOR}"  # Replaces `\text{`, and counts as a space. What follows it is not a variable.
_REWRITES = tuple(
    (re.compile(pattern), replacement)
    for pattern, replacement in (
        (r"\\(?:left|right|[bB]igg?[lr]?)(?![a-zA-Z])\.?|\\displaystyle|\\!|\*\*(?![\d(-])", ""),
        (r"\\(?:text)?color\s*\{\w+\}|\\boxed\s|\b(?:np|numpy|math)\.(?=[a-z])", ""),
        (r"(?<=[\d}])\s*\\q?quad\s*(?=[A-Za-z](?:_\w)?\s*=)", ", "),
        (r"(?<!\\)\\[,;: ]|\\q?quad|~", " "),
        (r"\*\*", "^"),
        (r"\\([$%])", r"\1"),
        (r"\\textdollar", "$"),
        (r"\\euro", "€"),
        (r"\\pounds", "£"),
        (r"(?<=\d)(?:\^\{?)?(?:\\(?:text|mathrm)\s*\{\s*)?(?:st|nd|rd|th)\}*\s*$", ""),
        (r"per cent\b", "percent"),
        (r"(?:\{\s*\})?\^\s*(?:\{\s*\\circ\s*\}|\\circ)|\\(?:text)?degree", "°"),
        (r"(?:\\(?:text|mathrm)\s*\{\s*([kM])\s*\}\s*|([kM])\s*)?\\Omega\s*$", r"\1\2Ω"),
        (r"(?<=[\d}])\s*\\mu\s*(?:\\(?:text|mathrm)\s*\{\s*([msgACF])\s*\}|([msACF]))\s*$", r" μ\1\2"),
        (r"\\AA(?![A-Za-z])", "Å"),
        (r"(?<![\w^.])(\d*\.?\d+)\s*\\(?:mathrm|text)\s*\{\s*[eE]\s*\}\s*\{\s*([-+]?\d+)\s*\}", r"\1e\2"),
        (r"\\mathrm\s*\{\s*([ide])\s*\}", r" \1"),
        (r"\\(?:mathbf|boldsymbol|bm|mathit|underline)\s*\{([^{}]*)\}", r" \1"),
        (r"\\(?:text[a-z]*|mathrm|mbox)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", rf"{_TEXT}\1 "),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\frac\s*(\d|\\pi)\s*(\d|\\pi)", r"\\frac{\1}{\2}"),
        (r"(?<![\w^.])(\d+) +(\d+)/(\d+)", r"\1\\frac{\2}{\3}"),
        (r"\\?sqrt\s*\(([^()]*)\)", r"\\sqrt{\1}"),
        (r"<=|\\leqslant|\\leq", r"\\le "),
        (r">=|\\geqslant|\\geq", r"\\ge "),
        (r"(?i)\b([ap])\.m\b\.?", r"\1m"),
        (r"(?<=\d)\s*[xX]\s*(?=10\s*\^)", r"\\times "),
        (r"\^\s*(?:\(([-+]?\d+)\)|([-+]?\d+(?:\.\d+)?))", r"^{\1\2}"),
        (r"^\s*([-$\d.,/]+)\s*\(([A-Za-z]{2}[A-Za-z /]*(?:\^\{\d\})?)\)\s*$", r"\1 \2"),
        (r"(?i)^\s*(?:the )?(?:final )?answer is\b", ""),
        (r"([$€£][\d.,]+) ?[kK]\b", r"\1 thousand"),
        (r"([$€£][\d.,]+) ?M\b", r"\1 million"),
        (r"([$€£][\d.,]+) ?(?:B|bn)\b", r"\1 billion"),
        (rf"(?<![\\A-Za-z])({FUNCTIONS})(?![A-Za-z])(?<!sec)", r"\\\1"),
        (r"(?s)(?<=\S)[\s,(]+(?:for (?:all|any|every|some)|where)\b.*", ""),
        (r"(?s)^\s*\\\{\s*[a-z]\s*(?:\\in\s*\\mathbb\s*\{?R\}?\s*)?(?:\||\\mid|:)(.*[<>\\].*)\\\}\s*$", r"\1"),
    )
)
_SYSTEM = re.compile(
    r"(?s)\s*(?:\\left\s*)?(?:\\\{)?\s*\\begin\{(cases|aligned|align\*?|gathered|array)\}(?:\{[lcr]+\})?(.*)\\end\{\1\}"
    r"\s*(?:\\right\s*\.?)?\s*"
)
_ENUMERATOR = re.compile(r"(?:^|(?<=[\s,;]))\((\d|[a-f]|i{1,3})\)\s*(?=[^\s,;^)])")
_STRUCTURE = re.compile(
    r"(?P<opens>[(\[{]|\\langle|\\begin)|(?P<closes>[)\]}]|\\rangle|\\end)"
    r"|(?P<separates>[,;\n]|\\cup(?![a-z])|(?<![\\A-Za-z])(?:and|or)(?![A-Za-z]))|(?P<equates>=|\\in(?![a-z]))"
)
_BRACKETS = re.compile(r"(\(|\[|\\\{|\\langle)(.*?)(\)|\]|\\\}|\\rangle)", re.DOTALL)
_CHOICE = re.compile(r"\(([A-E])\)\s*(.*)|([A-E])(?:[.):]\s+(.*))?", re.DOTALL)
_LEADING_WORDS = re.compile(
    r"(?i)(?:(?:about|approximately|exactly|either|only|all (?:real |positive )?(?:numbers|integers))\s+|\\approx\s*)+"
    r"(?=\S)(?![a-z]{2})"
)
_NAMED = re.compile(r"(?i)(?:([a-z][a-z ]+):|(maximum|minimum|max|min)(?: value)?(?: is)?\s)\s*(?=\S)")
_CURRENCY = re.compile(r"^(?:US|AU|CA|HK|NZ|[ACRS])\$|[$€£¥₹]|^(?:USD|EUR|Rs\.?)\s*(?=\d)")
_SUFFIX = re.compile(r"(?<![\\A-Za-z])[A-Za-z]+|/\s*[a-z]{2}|[%°¢Ω]|μ(?=[msgACF]\b)|[^\W\d_a-zA-Z\u0370-\u03ff]+")
_WORDS = re.compile(r"(?:[^\W\d_]|[\s.'/()-]|\^\{-?\d\})*")
_NOUN = re.compile(
    r"(?=[A-Za-z]{3})[A-Za-z]*[aeiouAEIOU]|(?:of|in|a|to|on|at|am|pm|AM|PM)(?: [a-z]{2}|(?<=[mM])$)|[^\x00-\u03ff]"
)
_CHANGES_VALUE = re.compile(r"(?i)\b(?:squared|cubed|factorial|halves|half|thirds?|(?:four|fif|ten)ths?|not|wrong)\b")
_SENSE = re.compile(r"(?i)\b(?:[ap]m|north|south|east|west|increase|decrease|profit|loss)\b")
_SCALE = re.compile(rf"\s*({'|'.join(SCALES)})(?![a-z])")
_PLAIN = re.compile(r"[-+]?\s*(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_MAGNITUDE = re.compile(rf"{_PLAIN.pattern}(?:\s*(?:\\times|\\cdot|\*)\s*10\s*\^\s*\{{\s*[-+]?\d+\s*\}}|/\d+)?")
_RATIONAL = re.compile(r"(-?)(?:\\frac\{(-?\d+)\}\{(0*[1-9]\d*)\}|(\d+)/(0*[1-9]\d*)|(\d*\.?\d+(?:[eE][-+]?\d\d?)?))")
_LONGEST_VOTE = 200  # Characters. A longer answer votes as it is written.
_COUNTING = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen"
    " eighteen nineteen twenty"
)
_SYNONYMS = (
    {word: str(number) for number, word in enumerate(_COUNTING.split())}
    | dict.fromkeys(["no solution", "no solutions", "empty set", r"\varnothing", r"\{\}"], r"\emptyset")
    | dict.fromkeys(["all real numbers", "all reals", r"\mathbb{r}"], r"(-\infty, \infty)")
    | dict.fromkeys(["infinity", "inf", r"+\infty"], r"\infty")
)


@dataclass(frozen=True)
class AnswerPart:
    """One value of an answer. `(B) v = 3 km north` has a choice, a label, a value, a unit and a sense."""

    whole: str  # With the label and the unit, which may yet turn out to be algebra.
    value: str
    label: str = ""
    unit: Unit = ()
    sense: str = ""
    choice: str = ""


def answer_parts(answer: str, mark: DecimalMark) -> tuple[AnswerPart, ...]:
    """Return the parts of an answer that is in `plain_spelling`. A set's parts are its members."""
    if answer.isascii() and answer.isdigit():
        return (AnswerPart(answer, answer),)
    text = without_delimiters(answer)
    if system := _SYSTEM.fullmatch(text):
        lines = [line for line in system[2].replace("&", " ").split(r"\\") if line.strip()]
        text = "; ".join(lines) if all("=" in line for line in lines) else text
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    text = with_decimal_points(text, mark).strip()
    numbered = _ENUMERATOR.split(text)
    if len(numbered) > 3 and not numbered[0] and numbered[1] in ("1", "a", "i"):
        sections = zip(numbered[1::2], numbered[2::2], strict=True)
        return tuple(replace(part, label=f"({name})") for name, section in sections for part in _parts(section))
    return _parts(text)


def vote_of(answer: str) -> str:
    """Return one spelling for answers that differ only in notation, such as `0.5` and `1/2`. It does no algebra."""
    if len(answer) > _LONGEST_VOTE:
        return answer
    parts = answer_parts(answer, ".")
    labelled = [f"{part.label if len(parts) > 1 else ''}={part.choice or _as_fraction(part.value)}" for part in parts]
    return "; ".join(sorted(labelled))


def _as_fraction(value: str) -> str:
    if not (found := _RATIONAL.fullmatch(value)):
        return re.sub(r"(?<!\d) | (?!\d)", "", value)
    number = Fraction(found[2] or found[4] or found[6]) / int(found[3] or found[5] or 1)
    return str(-number if found[1] else number)


def members(value: str) -> tuple[str, tuple[AnswerPart, ...]] | None:
    """Return the brackets and the members of a tuple, an interval or a set, and None for any other value."""
    found = _BRACKETS.fullmatch(value)
    if not found or any(depth < 0 for depth, _ in _depths(found[2])):
        return None
    inside = _parts(found[2], opens_sets=False)
    return (found[1] + found[3], inside) if len(inside) > 1 or found[1] == r"\{" else None


def _parts(text: str, opens_sets: bool = True) -> tuple[AnswerPart, ...]:
    pieces = [piece for written in _split(text, "separates") if (piece := written.strip().removesuffix(".").strip())]
    parts = tuple(_part(signed) for piece in pieces for signed in _both_signs(piece))
    if opens_sets and len(parts) == 1 and (inside := members(parts[0].value)) and inside[0] == r"\{\}":
        return inside[1]
    return parts


def _both_signs(piece: str) -> list[str]:
    if len(re.findall(r"\\pm(?![a-z])", piece)) != 1 or r"\{" in piece:
        return [piece]
    return [re.sub(r"\\pm(?![a-z])\s*", sign, piece) for sign in "+-"]


def _depths(text: str) -> Iterator[tuple[int, re.Match[str]]]:
    depth = 0
    for token in _STRUCTURE.finditer(text):
        depth += (token.lastgroup == "opens") - (token.lastgroup == "closes")
        yield depth, token


def _split(text: str, at: str) -> list[str]:
    """Split the text at the tokens of one kind that stand outside all brackets."""
    cuts = [token for depth, token in _depths(text) if depth == 0 and token.lastgroup == at]
    starts, ends = [0, *(cut.end() for cut in cuts)], [*(cut.start() for cut in cuts), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def _part(text: str) -> AnswerPart:
    choice = ""
    if found := _CHOICE.fullmatch(text):
        choice = found[1] or found[3]
        text = (found[2] or found[4] or choice).strip()
    if found := _LEADING_WORDS.match(text):
        text = text[found.end() :]
    exact, sign, rounded = text.partition(r"\approx")
    if sign:
        text = exact if re.search(r"[\d=]|\\pi", exact) else f"{exact}={rounded}"
    label, value = _labelled(text)
    whole = _CURRENCY.sub("", " ".join(text.split()))
    return replace(_quantity(value.strip()), whole=whole, label=label, choice=choice)


def _labelled(text: str) -> tuple[str, str]:
    """Separate `x = 3` into `x` and `3`. An equation such as `x + y = 3` stays whole."""
    if named := _NAMED.match(text):
        return (named[1] or named[2][:3]).casefold(), text[named.end() :]
    first, *others = _split(text, "equates")
    if not others or re.search(r"[<>]|\\[lgn]e\b", text):
        return "", text
    name = re.sub(r"[\s{}]", "", first)
    if not _has_variables(first):  # A worked sum.
        return "", text if _has_variables(others[-1]) and not _PLAIN.match(others[-1].strip()) else others[-1]
    is_name = not re.search(r"^\d|[-+*/^]|\\frac", re.sub(r"_\{[^{}]*\}", "", first).strip())
    return (name, others[-1]) if is_name else ("", text)


def _quantity(text: str) -> AnswerPart:
    currency = _CURRENCY.search(text)
    money = read_unit(currency[0])[0] if currency else ()
    text = _CURRENCY.sub("", text).strip()
    text = _SYNONYMS.get(" ".join(text.casefold().split()), text)
    for found in _SUFFIX.finditer(text):
        number, rest = text[: found.start()], text[found.start() :]
        if number.strip() and (part := _with_unit(number, rest)):
            return replace(part, unit=money + part.unit if rest.startswith("per ") else part.unit or money)
    text = " ".join(text.split())
    return AnswerPart(text, text, unit=money)


def _with_unit(number: str, rest: str) -> AnswerPart | None:
    """Read `rest` as the unit of `number`. Return None if it is more likely the rest of a formula."""
    is_text, value = _TEXT in number[len(number.rstrip()) :], number.strip()
    if not re.search(r"[\w})!.]$", value) or value.count("{") != value.count("}"):
        return None
    scale = _SCALE.match(rest)
    unit, end = read_unit(rest, scale.end() if scale else 0)
    tail = rest[end:].strip()
    if rest.startswith("/"):  # In "$2/hour" only the number can be compared.
        is_rate = _PLAIN.fullmatch(value) and _WORDS.fullmatch(tail) and (unit or _NOUN.match(tail[1:].strip()))
        return AnswerPart(value, value) if is_rate else None
    if _has_variables(value) and not (is_text and unit):
        return None
    if unit and _PLAIN.fullmatch(value) and _PLAIN.match(tail):
        return _sum(value, unit, _quantity(tail))
    if not _WORDS.fullmatch(tail) or _CHANGES_VALUE.search(tail):
        return None
    if re.match("[A-Za-z](?![A-Za-zΩ])", rest) and unit and not is_text:  # The h of "2h" is a variable.
        is_unit = len(unit) > 1 and "/" in rest
        is_spaced = number != value or (rest in ("m", "g", "L") and "/" not in value)
        is_unit |= bool(_MAGNITUDE.fullmatch(value)) and len(unit) == 1 and is_spaced
        if not is_unit or (tail and not _NOUN.match(tail)):
            return None
    elif not (unit or scale or (is_text and len(tail) > 1) or (_NOUN.match(tail) and not _is_product(number, tail))):
        return None
    sense = _SENSE.search(tail)
    if scale:
        value = rf"({value})\times {SCALES[scale[1]]}"
    return AnswerPart(value, value, unit=unit, sense=sense[0].casefold() if sense else "")


def _is_product(number: str, word: str) -> bool:
    """Return whether the letters after a number are variables, as in `2abc` and `2 abc`."""
    is_attached = number == number.rstrip() and word.isascii() and not _SENSE.fullmatch(word)
    return is_attached or word in "abcdefghijklmnopqrstuvwxyz"


def _sum(value: str, unit: Unit, smaller: AnswerPart) -> AnswerPart | None:
    """Add up a measure such as `2 hours 30 minutes`."""
    factor = conversion(smaller.unit, unit) if smaller.unit else None
    if factor is None or factor >= Fraction(1):
        return None
    total = rf"{value}+({smaller.value})\times \frac{{{factor.numerator}}}{{{factor.denominator}}}"
    return AnswerPart(total, total, unit=unit)


def _has_variables(text: str) -> bool:
    rest = re.sub(r"\\(?:frac|sqrt|pi|times|cdot|div|overline)|(?<=[\d.])[eE](?=[-+]?\d)", "", text)
    return re.search(r"[A-Za-z]", rest) is not None
