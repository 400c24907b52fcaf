"""Turns the Python objects in a recipe into the plain values that a YAML file could hold.

Rows and callables become names, which `data.given_rows` and `core.callables` look up.
"""

import difflib
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import Any

from pawl.components.config.data import DataSource
from pawl.components.core import callables
from pawl.components.data import given_rows
from pawl.components.data.readers.python_rows import is_a
from pawl.components.recipe.keys import field_at, sections

CODE_KEYS = ("function", "episode", "tools", "transform")  # Keys whose values look like file.py:name.
_SOURCE_KEYS = [field.name for field in fields(DataSource)]
_NOT_ROWS = str | os.PathLike | int | float | None


def as_plain(value: Any, dotted: str = "") -> Any:
    """Return a copy of the value of a dotted key, or of a whole recipe, that holds only plain values."""
    field, last = field_of(dotted), dotted.rpartition(".")[2]
    if _takes_dataset(dotted) or (last == "name" and _takes_dataset(dotted.removesuffix(".name"))):
        value = _with_named_rows(value, dotted)
    elif field and field.name in (*CODE_KEYS, "environment", "rewards"):
        value = _with_named_code(value, dotted, field.name, is_item=last != field.name)
    if isinstance(value, Mapping):
        return {name: as_plain(item, f"{dotted}.{name}".lstrip(".")) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item, f"{dotted}.{index}") for index, item in enumerate(value)]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if is_a(value, "numpy", "generic", "ndarray") else value


def field_of(dotted: str) -> Field[Any] | None:
    """Return the field of a dotted key, which may have a reward's name in place of its index."""
    return field_at(re.sub(r"(?<=environment\.rewards\.)[^.]+", "0", dotted))


def _takes_dataset(dotted: str) -> bool:
    field = field_of(dotted)
    return field is not None and DataSource in sections(field)


def _with_named_rows(value: Any, dotted: str) -> Any:
    key, last = dotted.removesuffix(".name"), dotted.rpartition(".")[2]
    held_out, may_be_keys = key.startswith("data.validation"), last != "name"
    if isinstance(value, _NOT_ROWS):
        return value
    if isinstance(value, Mapping) and may_be_keys and not _is_table(value):
        if not is_a(value.get("name"), "datasets", "DatasetDict"):
            return value
        name = given_rows.register(value["name"], key, value.get("split"), held_out)
        return {other: item for other, item in value.items() if other != "split"} | {"name": name}
    if isinstance(value, list | tuple) and may_be_keys and not last.isdecimal() and _is_mixture(value):
        return value
    if isinstance(value, list | tuple) and not may_be_keys and value and isinstance(value[0], str):
        return value  # A list of files in the wrong place, which the loader reports.
    return given_rows.register(value, key, held_out=held_out)


def _is_table(value: Mapping[Any, Any]) -> bool:
    """Return whether a mapping holds rows, by split or by column, and not the keys of a dataset."""
    if is_a(value, "datasets", "DatasetDict", "IterableDatasetDict"):
        return True
    are_columns = all(isinstance(x, list | tuple) or getattr(x, "ndim", 0) for x in value.values())
    return are_columns and bool(value.keys() - _SOURCE_KEYS)


def _is_mixture(items: Sequence[Any]) -> bool:
    """Return whether a list is one of datasets, and not one of rows. A row may well have a column called `name`."""
    if not items or not isinstance(first := items[0], Mapping) or is_a(first, "datasets", "DatasetDict"):
        return True
    name = first.get("name")
    is_list = isinstance(name, list | tuple)
    if (is_list and name and isinstance(name[0], Mapping)) or not (is_list or isinstance(name, _NOT_ROWS | dict)):
        return True
    # A misspelt key is reported as one, but `rejected` is a column and not a misspelling of `rejected_key`.
    known = (difflib.get_close_matches(str(key), _SOURCE_KEYS, cutoff=0.82) for key in first)
    return all(known) or is_a(name, "datasets", "DatasetDict")


def _with_named_code(value: Any, dotted: str, key: str, is_item: bool) -> Any:
    is_list = isinstance(value, list | tuple)
    if key == "environment":
        if isinstance(value, type) and hasattr(value, "step"):
            return {"episode": value}
        return {"function": value} if callable(value) else {"rewards": value} if is_list and value else value
    if key == "rewards" and not is_item:
        return [value] if callable(value) else value
    if key == "tools" and not is_item and (is_list or callable(value)):
        return _with_references(value if is_list else [value], dotted)
    is_code = callable(value) or (is_list and key == "function" and value and all(map(callable, value)))
    return callables.register([value], dotted)[0] if is_code else value


def _with_references(items: Sequence[Any], dotted: str) -> list[Any]:
    """Name the callables among tools together, so that they still share their state in a worker."""
    given = list(filter(callable, items))
    references = iter(callables.register(given, dotted) if given else ())
    return [next(references) if callable(item) else item for item in items]
