"""Finding a row's prompt and answer. Faults are `ValueError`s, to which the caller adds the row's place."""

import math
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pawl.components.records import Row

Message = dict[str, Any]

_PROMPT_NAMES = ("prompt", "question", "problem", "input", "query", "instruction", "messages")
# By preference: where a dataset has both, `solution` is the working and `answer` the result.
_ANSWER_NAMES = (("answer", "ground_truth", "expected_answer", "final_answer"), ("solution", "output", "target"))


@dataclass(frozen=True)
class Columns:
    """The names that the recipe gives. Where it gives none, the column is recognised in each row."""

    prompt_key: str | None = None
    answer_key: str | None = None

    def messages(self, row: Row) -> list[Message]:
        """The conversation that the model continues. A final assistant turn is the answer and is left out."""
        messages = self._conversation(row)
        if messages[-1]["role"] == "assistant":
            messages = messages[:-1]
        if not any(message["role"] == "user" and message["content"].strip() for message in messages):
            raise ValueError("the prompt is empty")
        return messages

    def prompt_text(self, row: Row) -> str:
        """The last user message, as written."""
        return next(message["content"] for message in reversed(self.messages(row)) if message["role"] == "user")

    def has_prompt(self, row: Row) -> bool:
        return self.prompt_key in row if self.prompt_key else bool(_matches(row, _PROMPT_NAMES))

    def answer(self, row: Row) -> str:
        names = next((names for names in _ANSWER_NAMES if _matches(row, names)), None)
        if not self.answer_key and not names and self.has_prompt(row):
            last = self._conversation(row)[-1]
            if last["role"] == "assistant" and last["content"].strip():
                return last["content"]
        key = _find(row, self.answer_key, names or _ANSWER_NAMES[0], "answer")
        value = row[key]
        if type(value) is int or (type(value) is float and math.isfinite(value)):
            return format(Decimal(str(value)), "f")
        if not isinstance(value, str) or not value.strip():
            raise ValueError(f"{key!r} must be a number or text that is not empty, not {value!r:.60}")
        return value

    def _conversation(self, row: Row) -> list[Message]:
        key = _find(row, self.prompt_key, _PROMPT_NAMES, "prompt")
        value = row[key]
        if isinstance(value, str):
            return [{"role": "user", "content": value}]
        if isinstance(value, list) and value and all(_is_message(item) for item in value):
            return value
        raise ValueError(f'{key!r} must be text, or messages that each have text as "role" and "content"')


def _is_message(item: object) -> bool:
    return isinstance(item, dict) and all(isinstance(item.get(part), str) for part in ("role", "content"))


def _matches(row: Row, names: tuple[str, ...]) -> list[str]:
    return [key for key in row if key.strip().lower() in names]


def _find(row: Row, given: str | None, names: tuple[str, ...], role: str) -> str:
    found = [key for key in row if key == given] if given else _matches(row, names)
    if len(found) > 1:
        raise ValueError(f"the {role} could be {' or '.join(map(repr, found))}; choose with data.{role}_key")
    if not found:
        wanted = f"column {given!r} (data.{role}_key)" if given else f"{role} column; name it with data.{role}_key"
        raise ValueError(f"no {wanted}. The row has: {', '.join(row) or 'nothing'}")
    return found[0]
