"""A reader for JSON text: an object on each line, an array of objects, or objects that span lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import TextIO

from pawl.components.core.text import encoded
from pawl.components.errors import InputError
from pawl.components.rows.row_store import MAX_ROW_BYTES, not_json, too_large

_CHUNK = 2**16
_SPACE = re.compile(r"[\s\ufeff]*")
_SPANNING = re.compile(r"\[|\{[ \t]*\n")
_ARRAY, _BRACE = re.compile(r"\["), re.compile(r"\}")
_WRAPPED_ARRAY = re.compile(r'\{\s*"(?:data|rows|records|examples|items)"\s*:\s*\[(?=\s*\{)')


def json_rows(stream: TextIO, name: str, may_be_wrapped: bool) -> Iterator[tuple[int, bytes]]:
    """Yield each row's line number and JSON. `may_be_wrapped` accepts an object around the array: `{"data": []}`."""
    cursor = _Cursor(stream, name)
    cursor.peek()
    if may_be_wrapped and cursor.take(_WRAPPED_ARRAY):
        yield from _array_items(cursor)
        if not cursor.peek() or not cursor.take(_BRACE) or cursor.peek():
            raise InputError(f"{cursor.where}: only a closing brace may follow the array of rows")
    elif _SPANNING.match(cursor.rest):
        while cursor.peek():
            yield from _array_items(cursor) if cursor.take(_ARRAY) else [cursor.value()]
    else:
        yield from _lines(cursor.rest, cursor.line, stream, name)


def _lines(start: str, first_line: int, stream: TextIO, name: str) -> Iterator[tuple[int, bytes]]:
    """Yield the lines of a JSONL file without parsing them, which makes copying a large file quick."""
    limit = MAX_ROW_BYTES + 1
    # Not `splitlines`, which also cuts at separators that JSON allows inside a string.
    first_lines = (start + stream.readline(limit)).removesuffix("\n").split("\n")
    for number, line in zip(count(first_line), chain(first_lines, iter(lambda: stream.readline(limit), ""))):
        if len(line) >= limit:
            raise too_large(f"{name}, line {number}")
        if line := line.lstrip("\ufeff").rstrip():  # Files that were joined have byte-order marks inside.
            yield number, encoded(line, name, number)


def _array_items(cursor: "_Cursor") -> Iterator[tuple[int, bytes]]:
    while cursor.peek() != "]":
        yield cursor.value()
        if cursor.peek() != "]":
            cursor.expect(",")
    cursor.expect("]")


class _Cursor:
    """A parser that reads JSON one value at a time, so that a large array is never in memory."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._text, self._position = "", 0
        self._decode = json.JSONDecoder().raw_decode
        self.line = 1

    @property
    def rest(self) -> str:
        return self._text[self._position :]

    @property
    def where(self) -> str:
        return f"{self._name}, line {self.line}"

    def peek(self) -> str:
        """Skip whitespace and return the next character, or an empty string at the end."""
        while self.take(_SPACE) and self._position == len(self._text) and self._read_more():
            pass
        return self._text[self._position : self._position + 1]

    def take(self, pattern: re.Pattern[str]) -> bool:
        if match := pattern.match(self._text, self._position):
            self._move_to(match.end())
        return match is not None

    def expect(self, character: str) -> None:
        if self.peek() != character:
            raise InputError(
                f"{self.where}: not valid JSON: expected {character!r}, found {self.peek() or 'the end'!r}"
            )
        self._move_to(self._position + 1)

    def value(self) -> tuple[int, bytes]:
        while True:
            try:
                _, end = self._decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                # A value that the end of the chunk cuts off fails in its last string, or at its last word.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - 16
                if is_cut and len(self._text) - self._position > MAX_ROW_BYTES:
                    raise too_large(self.where) from None
                if not is_cut or not self._read_more():
                    self._move_to(error.pos)
                    raise InputError(f"{self.where}: not valid JSON: {error.msg}") from None
            except (ValueError, RecursionError) as error:
                raise not_json(self.where, error) from None
        row = self.line, encoded(self._text[self._position : end], self._name, self.line)
        self._move_to(end)
        return row

    def _move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        rest = self.rest
        if more := self._stream.read(max(_CHUNK, len(rest))):
            self._text, self._position = rest + more, 0
        return bool(more)
