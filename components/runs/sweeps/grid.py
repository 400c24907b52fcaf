"""The combinations of a sweep: overrides with several values become one list of plain overrides for each run."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from pawl.components.config.data import DataSource
from pawl.components.errors import InputError
from pawl.components.recipe.keys import sections, takes_list
from pawl.components.recipe.overrides import Override, override_texts
from pawl.components.recipe.python_values import field_of
from pawl.components.recipe.yaml_text import parse_yaml
from pawl.components.secrets import masked

MAX_RUNS = 1000
_QUOTES = "'\""
_ADVICE = "Put quotes around a value that has commas, as in 'key=\"a, b\"'."


@dataclass(frozen=True)
class Choice:
    """One value of one key, as text for people, and the overrides that set it."""

    key: str
    value: str
    overrides: tuple[str, ...]


@dataclass(frozen=True)
class Combination:
    values: dict[str, str]  # Those of the swept keys, with secrets masked.
    overrides: tuple[str, ...]  # All of them, swept or not, in the order given.

    def __str__(self) -> str:
        return " ".join(f"{key}={value}" for key, value in self.values.items())


def combinations(overrides: Iterable[Override]) -> list[Combination]:
    """Return every combination of the overrides' values. The last key varies fastest."""
    axes = [axis for override in overrides for axis in _axes(override)]
    keys, swept = [axis[0].key for axis in axes], {axis[0].key for axis in axes if len(axis) > 1}
    if repeated := [key for key in keys if key in swept and keys.count(key) > 1]:
        raise InputError("is given twice", key=repeated[0], hint="List all its values in one place.")
    if (count := math.prod(map(len, axes))) > MAX_RUNS:
        raise InputError(f"These values make {count} runs, and a sweep has at most {MAX_RUNS}.")
    return [
        Combination(
            {x.key: masked(x.value) for x in chosen if x.key in swept}, tuple(t for x in chosen for t in x.overrides)
        )
        for chosen in itertools.product(*axes)
    ]


def split_values(text: str) -> list[str]:
    """Split text at the commas that are outside brackets, braces and quotes. Raise `ValueError` if one is left open."""
    values, start, depth, quote, previous = [], 0, 0, "", ","
    characters = enumerate(text)
    for index, character in characters:
        if quote:
            if (quote == '"' and character == "\\") or text[index : index + 2] == quote * 2 == "''":
                next(characters, None)
            elif character == quote:
                quote = ""
        elif character in _QUOTES and (previous == "," or (depth and previous in "[{:")):  # Not an apostrophe.
            quote = character
        elif character in "[{":
            depth += 1
        elif character in "]}":
            depth = max(depth - 1, 0)
        elif character == "," and not depth:
            values.append(text[start:index].strip())
            start = index + 1
        previous = previous if character.isspace() else character
    if (depth or quote) and "," in text[start:]:
        raise ValueError(f"a {'quote' if quote else 'bracket'} is not closed in {text[start:]!r:.80}")
    return [*values, text[start:].strip()] if values else [text]


def _axes(override: Override) -> Iterator[list[Choice]]:
    if isinstance(override, str):
        yield _axis_of_text(override)
    elif isinstance(override, Mapping):
        for key, value in override.items():
            yield from _axes_of_value(key, value)
    else:
        override_texts([override])  # This raises.


def _axis_of_text(override: str) -> list[Choice]:
    key, equals, text = override.partition("=")
    if not equals:
        raise InputError(f"{override!r} is not an override: write key=value,value, as in seed=0,1")
    try:
        values = split_values(text)
    except ValueError as error:
        raise InputError(str(error), key=key, hint=_ADVICE) from None
    if len(values) > 1 and not all(values):
        raise InputError(f"one of the values in {text!r:.80} is empty", key=key, hint=_ADVICE)
    return [_choice_of_text(key, value) for value in values]


def _choice_of_text(key: str, value: str) -> Choice:
    if len(value) > 1 and value[0] == value[-1] and value[0] in _QUOTES:  # A key for text would keep the quotes.
        return _choice(key, parse_yaml(value, f"override {key}"))
    return Choice(key, value, (f"{key}={value}",))


def _axes_of_value(key: str, value: Any) -> Iterator[list[Choice]]:
    if isinstance(value, Mapping) and _has_axis(key, value):
        for name, item in value.items():
            yield from _axes_of_value(f"{key}.{name}", item)
    elif not _is_axis(key, value):
        yield [_choice(key, value)]
    elif not 0 < len(value) <= MAX_RUNS:
        raise InputError(f"needs from 1 to {MAX_RUNS} values to try, and has {len(value)}", key=key)
    else:
        yield [_choice(key, item) for item in value]


def _has_axis(key: str, value: Any) -> bool:
    if isinstance(value, Mapping) and not _is_dataset(key):  # A dataset's dict may be a table of columns.
        return any(_has_axis(f"{key}.{name}", item) for name, item in value.items())
    return _is_axis(key, value)


def _is_axis(key: str, value: Any) -> bool:
    """Return whether a value lists the values to try. For a key that takes a list, only a list of lists does."""
    is_array = type(value).__module__ == "numpy" and value.ndim > 0
    if not (is_array or isinstance(value, list | range)):
        return False
    if _is_dataset(str(key).removesuffix(".name")) and any(isinstance(item, Mapping) for item in value):
        return False  # These are rows.
    if (field := field_of(str(key))) and takes_list(field) and not str(key).rpartition(".")[2].isdecimal():
        return len(value) > 0 and all(isinstance(item, list | tuple) for item in value)
    return True


def _is_dataset(key: str) -> bool:
    return (field := field_of(str(key))) is not None and DataSource in sections(field)


def _choice(key: str, value: Any) -> Choice:
    texts = override_texts([{key: value}])
    is_plain = isinstance(value, str | int | float)
    described = ", ".join(text.removeprefix(key).lstrip(".=") for text in texts)
    return Choice(key, str(value) if is_plain else described, texts)
