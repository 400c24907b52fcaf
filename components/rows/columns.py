"""Recognition of a row's columns by their names."""

import re
from dataclasses import astuple, dataclass, fields
from functools import lru_cache
from typing import Any

from pawl.components.config.data import RowSettings
from pawl.components.errors import RowError
from pawl.components.records import Row

Names = tuple[str, ...]

CONVERSATION: Names = ("messages", "conversations", "conversation")
PROMPT: Names = ("prompt", "question", "problem", "input", "query", "instruction", *CONVERSATION)
COMPLETION: Names = ("completion", "response", "output", "answer", "solution", "target")
CHOSEN: Names = ("chosen", "chosen_response", "response_chosen", "preferred_output")
REJECTED: Names = ("rejected", "rejected_response", "response_rejected", "non_preferred_output")
LABEL: Names = ("label", "kto_tag")
SYSTEM: Names = ("system", "system_prompt")
IMAGES: Names = ("image", "images", "image_path", "image_paths", "image_url", "image_urls")
# RESULT is preferred to WORKING: where a dataset has both, `solution` is the working and `answer` the result.
RESULT: Names = ("answer", "ground_truth", "expected_answer", "final_answer")
WORKING: Names = ("solution", "output", "target", "response")


@dataclass(frozen=True)
class Columns:
    """The column names that the recipe gives. Where it gives none, the column is recognised in each row."""

    prompt_key: str | None = None
    answer_key: str | None = None
    chosen_key: str | None = None
    rejected_key: str | None = None
    label_key: str | None = None

    @classmethod
    def of(cls, settings: RowSettings) -> "Columns":
        return cls(**{field.name: getattr(settings, field.name) for field in fields(cls)})

    def known_names(self) -> set[str]:
        given = (plain_name(name) for name in astuple(self) if name)
        return {*given, *PROMPT, *COMPLETION, *CHOSEN, *REJECTED, *RESULT, *WORKING, "text"}


@lru_cache(maxsize=4096)
def plain_name(column: str) -> str:
    return re.sub(r"[\s_-]+", "_", column.strip().lower())


def matches(row: Row, names: Names) -> list[str]:
    """Return the row's columns with one of these names. Of several, null ones are dropped: mixed tables have gaps."""
    found = _matching(tuple(row), names)
    return found if len(found) < 2 else [key for key in found if row[key] is not None] or found[:1]


def optional(row: Row, names: Names) -> Any:
    """Return the value of the first column with one of these names, or None."""
    found = matches(row, names)
    return row[found[0]] if found else None


def nested(row: Row, dotted: str) -> Any:
    """Return the value at a path such as `extra_info.answer`, or None."""
    value: Any = row
    for name in dotted.split("."):
        value = value.get(name) if isinstance(value, dict) else None
    return value


def find(row: Row, given: str | None, names: Names, role: str) -> tuple[str, Any]:
    """Return the name and value of the column `given` by the recipe, or else of the only one among `names`."""
    if given and given in row:
        return given, row[given]
    found = matches(row, (plain_name(given),) if given else names)
    if len(found) == 1:
        return found[0], row[found[0]]
    if found:
        raise RowError(f"the {role} could be {' or '.join(map(repr, found))}; choose with data.{role}_key")
    if given and (value := nested(row, given)) is not None:
        return given, value
    wanted = f"column {given!r} (data.{role}_key)" if given else f"{role} column; name it with data.{role}_key"
    raise RowError(f"no {wanted}. The row has: {', '.join(row)[:300] or 'nothing'}")


@lru_cache(maxsize=1024)
def _matching(keys: Names, names: Names) -> list[str]:
    return [key for key in keys if plain_name(key) in names]
