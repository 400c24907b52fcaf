"""Prints results as JSON or aligned text, and notes, which may hold a secret link."""

import json
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from pawl.components.core.handles import PrivateNote
from pawl.infra.process.stop import handling_signals

_SHOWN_CHARACTERS = 2000  # A longer text is shown without its middle.


def print_report(result: object, as_json: bool, lines: Callable[[], Iterable[str]]) -> None:
    """Print `result` as JSON, or else print the text that `lines` returns."""
    for line in [json.dumps(result, indent=2, default=str)] if as_json else lines():
        print(line)


def print_note(event: object) -> None:
    """Print a note to standard error, so that the command's result can be piped to another program."""
    print(event, file=sys.stderr)


def for_output(note: str) -> str:
    """Return the text of an incidental note. Only a terminal gets the secret, since a pipe may end in a shared log."""
    return note.private if isinstance(note, PrivateNote) and sys.stdout.isatty() else note


def as_asked_for(note: PrivateNote) -> str:
    """Return the text of a note that the user asked for. The secret is left out only of a file that others may read."""
    mode = os.fstat(1).st_mode
    return note if stat.S_ISREG(mode) and mode & (stat.S_IRGRP | stat.S_IROTH) else note.private


def aligned(rows: Iterable[Sequence[str]], gap: int = 3, has_heading: bool = False) -> list[str]:
    """Return rows as lines with aligned columns. Only a terminal gets styles, and no cell is read as rich markup."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, gap))
    for index, row in enumerate(rows):
        table.add_row(*map(Text, row), style="bold" if has_heading and not index else None)
    # Cells are never wrapped, so that a path or a command in one can be copied.
    console = Console(width=sys.maxsize, height=1, force_terminal=sys.stdout.isatty(), force_jupyter=False)
    with console.capture() as captured:
        console.print(table)
    return [line.rstrip() for line in captured.get().split("\n")[:-1]]


def field_lines(fields: Iterable[tuple[str, str]]) -> list[str]:
    """Return aligned `Label: value` lines. An empty label continues the field above."""
    return aligned(((label and f"{label}:", value) for label, value in fields), gap=1)


def table_lines(rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> list[str]:
    """Return mappings as a table with one line for each. By default every key is a column."""
    names = list(columns or (rows[0] if rows else ()))
    cells = [["" if row[name] is None else " ".join(str(row[name]).split()) for name in names] for row in rows]
    return aligned([[name.upper() for name in names], *cells], has_heading=True) if rows else []


@contextmanager
def until_interrupted() -> Iterator[None]:
    """Treat Ctrl-C and SIGTERM as the normal end of the block, for commands that serve until they are stopped."""
    with suppress(KeyboardInterrupt), handling_signals():
        yield


def printable(text: str) -> str:
    """Shorten text and escape its control characters. A dataset may hold anything, including terminal escapes."""
    if len(text) > _SHOWN_CHARACTERS:
        text = f"{text[: _SHOWN_CHARACTERS // 2]} (...) {text[-_SHOWN_CHARACTERS // 2 :]}"
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def shortened(text: str, limit: int = 400) -> str:
    """Return text as one short printable line. A model may write anything, including terminal escapes."""
    line = "".join(char if char.isprintable() else " " for char in text)
    return line if len(line) <= limit else f"{line[: limit // 2]} [...] {line[-limit // 2 :]}"
