"""Warns of a collapse or a gamed reward while a run trains, once for each kind of trouble."""

from pawl.components.core.handles import Listener, WarningNote
from pawl.components.metrics.curves import Line
from pawl.components.runs.diagnosing import Diagnoser
from pawl.infra.driver.context import RunContext

_LOOKS_PER_AGE, _MOST_STEPS_BETWEEN_LOOKS = 20, 25


class Warnings:
    def __init__(self, context: RunContext, notify: Listener) -> None:
        self._context, self._notify, self._diagnoser = context, notify, Diagnoser(context.directory)
        self._said: set[str] = set()

    def reload(self) -> None:
        """Read the finished steps. Trouble that they show was announced when they were trained."""
        self._lines: list[Line] = [*self._context.directory.metrics.read()]
        self._said |= {found.kind for found in self._diagnoser.diagnose(self._lines)}

    def record(self, line: Line) -> None:
        """Take a finished step. A look costs more as the run grows, so later steps are not all looked at."""
        self._lines.append(line)
        interval = min(line["step"] // _LOOKS_PER_AGE + 1, _MOST_STEPS_BETWEEN_LOOKS)
        if line["step"] % interval and "validation/samples" not in line and line["step"] < self._context.total_steps:
            return
        example = ""
        for found in self._diagnoser.diagnose(self._lines):
            if found.kind not in self._said:
                shown, example = "" if found.example == example else found.example, found.example
                self.say_once(found.kind, f"{found.title} at step {line['step']}: {found.message} {shown}".strip())

    def say_once(self, kind: str, message: str) -> None:
        if kind not in self._said:
            self._said.add(kind)
            self._notify(WarningNote(message))
