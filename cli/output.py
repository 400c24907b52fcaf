"""Prints results as JSON or aligned text, the progress of long commands, and notes, which may hold a secret link."""

import errno
import json
import os
import stat
import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from pawl.components.core.handles import PrivateNote, StepFinished
from pawl.infra.process.stop import handling_signals

_BAR_WIDTH = 16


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


class ProgressPrinter:
    """A run listener that prints each note, and one line for each finished step."""

    def __init__(self) -> None:
        self._seconds: deque[float] = deque(maxlen=20)

    def __call__(self, event: str | StepFinished) -> None:
        try:
            print(for_output(event) if isinstance(event, str) else self._line(event), flush=True)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            # The reader has gone, which is no reason to end a run. Later output, and the flush at exit, go nowhere.
            with Path(os.devnull).open("w") as nowhere:
                os.dup2(nowhere.fileno(), sys.stdout.fileno())

    def _line(self, event: StepFinished) -> str:
        from pawl.components.metrics.sample_scores import with_display_names

        metrics = {name: value for name, value in with_display_names(event.metrics).items() if value is not None}
        filled = _BAR_WIDTH * event.step // event.total_steps
        parts = [f"[{'#' * filled:{_BAR_WIDTH}}] step {event.step:{len(str(event.total_steps))}}/{event.total_steps}"]
        if event.step:
            self._seconds.append(metrics["timing/train/total_step_time"])
            minutes, seconds = divmod(round(statistics.fmean(self._seconds) * (event.total_steps - event.step)), 60)
            if metric := _first_metric(metrics, "train", "reward", "teacher_gap", "loss"):
                parts.append(metric)
            parts += [f"{self._seconds[-1]:5.1f} s", f"{minutes // 60}:{minutes % 60:02}:{seconds:02} left"]
        if metric := _first_metric(metrics, "validation", "accuracy", "reward", "teacher_gap", "loss"):
            parts.append(f"validation {metric}")
        graded, rows = (metrics.get(f"validation/{name}") for name in ("graded_rows", "samples"))
        if graded not in (None, rows):
            parts.append(f"on {graded} of {rows} rows")
        return "  ".join(parts)


def _first_metric(metrics: Mapping[str, float], section: str, *names: str) -> str | None:
    """Format the first of the named metrics that the step has."""
    found = (f"{name} {metrics[f'{section}/{name}']:.3f}" for name in names if f"{section}/{name}" in metrics)
    return next(found, None)
