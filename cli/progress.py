"""Shows the progress of a run on standard output."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pawl.cli.output import for_output
from pawl.components.core.display import Display
from pawl.components.core.handles import StepFinished, WarningNote

if TYPE_CHECKING:
    from pawl.cli.terminal import Terminal


class ProgressPrinter(Display):
    """A run listener that prints notes and finished steps. A terminal gets a table and bars, and a pipe lines."""

    _terminal: "Terminal | None" = None

    @property
    def is_live(self) -> bool:
        return self._terminal is not None

    def open(self, step: int, total_steps: int, has_kl: bool) -> None:
        super().open(step, total_steps, has_kl)
        if sys.stdout.isatty():
            from pawl.cli.terminal import Terminal

            if (terminal := Terminal(self)).can_draw:
                self._terminal = terminal
                with _ignoring_lost_reader():
                    terminal.start()

    def close(self) -> None:
        super().close()
        terminal, self._terminal = self._terminal, None
        if terminal:
            with _ignoring_lost_reader():
                terminal.stop()

    def show_note(self, note: str) -> None:
        with _ignoring_lost_reader():
            if self._terminal and isinstance(note, WarningNote):
                self._terminal.warn(note)
            elif self._terminal:
                self._terminal.print(for_output(note))
            else:
                print(for_output(note), flush=True)

    def show_step(self, event: StepFinished) -> None:
        from pawl.cli.step_table import log_line

        with _ignoring_lost_reader():
            if self._terminal:
                self._terminal.print_step(event)
            else:
                print(log_line(event, self.has_kl, self.seconds_left), flush=True)


@contextmanager
def _ignoring_lost_reader() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        # The reader has gone, which is no reason to end a run. Later output, and the flush at exit, go nowhere.
        with Path(os.devnull).open("w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())
