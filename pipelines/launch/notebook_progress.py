"""Shows a run in a notebook, as one output that is updated in place. It needs no widget, so a saved copy keeps it."""

import sys
import threading
from collections import deque
from collections.abc import Sequence
from html import escape
from typing import Any

from pawl.components.core.display import Display
from pawl.components.core.handles import StepFinished, WarningNote
from pawl.components.metrics.step_figures import Figure, clock, step_figures

_REFRESH_SECONDS = 1.0
_MOST_ROWS, _LATEST_ROWS, _MOST_NOTES = 12, 3, 50
_SECTIONS = {"train": "Training", "validation": "Validation"}


def in_notebook() -> bool:
    """Return whether this process is a Jupyter kernel. IPython is never imported for that."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


class NotebookProgress(Display):
    """Bars for the run and its stage, tables of steps that span the whole run, its warnings, and its notes."""

    def __init__(self) -> None:
        super().__init__()
        self._rows: dict[str, list[tuple[int, list[Figure]]]] = {section: [] for section in _SECTIONS}
        self._notes: deque[str] = deque(maxlen=_MOST_NOTES)
        self._warnings: list[str] = []
        self._outcome: str | None = None
        self._handle: Any = None
        self._lock, self._closed = threading.RLock(), threading.Event()
        self._refresher: threading.Thread | None = None

    @property
    def is_live(self) -> bool:
        return True

    def open(self, step: int, total_steps: int, has_kl: bool) -> None:
        super().open(step, total_steps, has_kl)
        self._closed.clear()
        self._refresher = threading.Thread(target=self._keep_drawing, name="pawl-notebook", daemon=True)
        self._refresher.start()

    def close(self) -> None:
        super().close()
        self._closed.set()
        if self._refresher:
            self._refresher.join()
        self._refresher = None

    def end(self, outcome: str) -> None:
        """Draw the final state. A command that had nothing to say, such as one with bad input, draws nothing."""
        self._outcome = outcome
        if self._handle:
            self._draw()

    def show_note(self, note: str) -> None:
        with self._lock:
            (self._warnings if isinstance(note, WarningNote) else self._notes).append(note)
        if not self._refresher:
            self._draw()

    def show_step(self, event: StepFinished) -> None:
        with self._lock:
            for section, rows in self._rows.items():
                rows[:] = [row for row in rows if row[0] < event.step]  # A repair may have rolled the run back.
                if figures := step_figures(event.metrics, section, self.has_kl):
                    rows.append((event.step, figures))

    def bundle(self) -> dict[str, str]:
        """Return the output as HTML and as plain text, by media type."""
        with self._lock:
            tables = {_SECTIONS[section]: _cells(rows) for section, rows in self._rows.items() if rows}
            bars, notes, warnings = self._bars(), list(self._notes), list(self._warnings)
        html = [_html_bar(*bar) for bar in bars]
        html += [f'<p style="border-left: 4px solid #d97706; padding-left: 8px">{escape(x)}</p>' for x in warnings]
        html += [_html_table(title, cells) for title, cells in tables.items()]
        if notes:
            earlier = "".join(f"<div>{escape(note)}</div>" for note in notes[:-1])
            html.append(f"<details><summary>{escape(notes[-1])}</summary>{earlier}</details>")
        text = [label for label, _, _ in bars] + warnings
        for title, cells in tables.items():
            sizes = [max(map(len, column)) for column in zip(*cells, strict=True)]
            text += [title, *("  ".join(map(str.rjust, row, sizes)) for row in cells)]
        # These classes keep a pair of dollar signs in a sample from being typeset.
        page = f'<div class="tex2jax_ignore mathjax_ignore">{"".join(html)}</div>'
        return {"text/html": page, "text/plain": "\n".join(text + notes[-1:])}

    def _bars(self) -> list[tuple[str, int, int | None]]:
        """Return the label, the work done and the work due of each bar."""
        position, activity = f"step {self.step}/{self.total_steps}", self.activity
        if not self.total_steps:
            return [] if self._outcome else [("Starting", 0, None)]
        if self._outcome:
            return [(f"{self._outcome} at {position}", self.step, self.total_steps)]
        left = "" if self.seconds_left is None else f", {clock(self.seconds_left)} left"
        bars: list[tuple[str, int, int | None]] = [(position + left, self.step, self.total_steps)]
        if activity:
            done, total, kind = activity.count() or (0, None, "")
            counted = f", {done}/{total} {kind}" if total else ""
            bars.append((f"{activity.label}, {clock(activity.seconds)}{counted}", done, total))
        return bars

    def _keep_drawing(self) -> None:
        while not self._closed.wait(_REFRESH_SECONDS):
            self._draw()

    def _draw(self) -> None:
        if self._handle is None:
            self._handle = sys.modules["IPython"].display.display(self.bundle(), raw=True, display_id=True)
        else:
            self._handle.update(self.bundle(), raw=True)


def _cells(rows: Sequence[tuple[int, list[Figure]]]) -> list[list[str]]:
    """Return a heading and rows: the first, the latest few, and evenly spaced ones between them."""
    stride = -(-max(len(rows) - _LATEST_ROWS, 1) // (_MOST_ROWS - _LATEST_ROWS))
    shown = [*rows[:-_LATEST_ROWS:stride], *rows[-_LATEST_ROWS:]]
    texts = [(step, {(x.label, x.is_component): x.text for x in figures}) for step, figures in shown]
    columns = list(dict.fromkeys(column for _, values in reversed(texts) for column in values))
    heading = ["step", *(label for label, _ in columns)]
    return [heading, *([str(step), *(values.get(column, "") for column in columns)] for step, values in texts)]


def _html_bar(label: str, done: int, total: int | None) -> str:
    amount = f'value="{done}" max="{total}" ' if total else ""
    return f'<div><progress {amount}style="width: 300px; vertical-align: middle"></progress> {escape(label)}</div>'


def _html_table(title: str, cells: Sequence[Sequence[str]]) -> str:
    def row(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align: right">{escape(x)}</{tag}>' for x in texts) + "</tr>"

    caption = f'<caption style="caption-side: top; text-align: left; font-weight: bold">{title}</caption>'
    body = "".join(row("td", texts) for texts in cells[1:])
    return f'<table style="margin: 8px 0">{caption}<thead>{row("th", cells[0])}</thead><tbody>{body}</tbody></table>'
