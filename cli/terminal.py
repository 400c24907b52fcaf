"""Draws a run in a terminal: a table of steps that scrolls, above live bars for the run and its present stage."""

import sys

from rich.console import Console, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from pawl.cli.step_table import StepTable
from pawl.components.core.display import Display
from pawl.components.core.handles import StepFinished
from pawl.components.metrics.step_figures import clock


class Terminal:
    """The terminal during one run. All that is printed meanwhile, such as a reward's output, goes above the bars."""

    def __init__(self, display: Display) -> None:
        self._display, self._table = display, StepTable()
        # Printed text is never read as markup, and the terminal wraps it, so that a link in it can be copied.
        self._console = Console(file=sys.stdout, soft_wrap=True, markup=False, highlight=False, emoji=False)
        self._live = Live(
            console=self._console, get_renderable=self._bars, transient=True, redirect_stderr=sys.stderr.isatty()
        )

    @property
    def can_draw(self) -> bool:
        return self._console.is_interactive

    def start(self) -> None:
        self._live.start()
        self._console.show_cursor()  # A run that is killed could not bring the cursor back.

    def stop(self) -> None:
        self._live.stop()

    def print(self, text: str, style: str = "") -> None:
        self._console.print(Text(text, style))

    def warn(self, text: str) -> None:
        self._console.print(Text(text, "yellow"), soft_wrap=False)

    def print_step(self, event: StepFinished) -> None:
        for line, style in self._table.lines(event, self._display.has_kl, self._console.width):
            self.print(line, style)

    def _bars(self) -> RenderableType:
        display, activity = self._display, self._display.activity
        grid, width = Table.grid(padding=(0, 2)), max(min(self._console.width - 52, 40), 4)
        grid.add_column(no_wrap=True, min_width=16)
        grid.add_column(width=width)
        grid.add_column(no_wrap=True)
        left = "" if display.seconds_left is None else f"{clock(display.seconds_left)} left"
        grid.add_row(f"step {display.step}/{display.total_steps}", ProgressBar(display.total_steps, display.step), left)
        if activity:
            done, total, kind = activity.count() or (0, None, "")
            counted = f"  {done}/{total} {kind}" if total else ""
            grid.add_row(activity.label, ProgressBar(total, done), clock(activity.seconds) + counted)
        return grid
