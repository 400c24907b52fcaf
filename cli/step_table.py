"""Lays out the figures of finished steps as lines of text: a table for a terminal, and labelled lines for a log."""

from collections.abc import Iterator, Sequence

from rich.cells import cell_len

from pawl.components.core.handles import StepFinished
from pawl.components.metrics.step_figures import Figure, clock, step_figures

_SHORT_LABELS = {"truncated": "trunc", "grad norm": "grad", "teacher gap": "gap", "critic loss": "critic"}
_LEAST_WIDTHS = {"truncated": 4, "lr": 7}
_USUAL_WIDTH, _ROWS_PER_HEADING, _GAP = 6, 20, "  "


def log_line(event: StepFinished, has_kl: bool, seconds_left: float | None) -> str:
    """Return one line that names each of its figures, so that it can be found and read alone."""
    parts = [f"step {_position(event)}", *map(_labelled, step_figures(event.metrics, "train", has_kl))]
    if event.step:
        parts += [_duration(event), f"{clock(seconds_left or 0)} left"]
    if held_out := step_figures(event.metrics, "validation"):
        parts.append(f"validation {_GAP.join(map(_labelled, held_out))}")
    return _GAP.join(parts)


class StepTable:
    """A table that grows by a row for each step. Figures that do not fit its width go on labelled lines below."""

    def __init__(self) -> None:
        self._heading, self._rows = "", 0

    def lines(self, event: StepFinished, has_kl: bool, width: int) -> Iterator[tuple[str, str]]:
        """Yield each line with its style."""
        if figures := step_figures(event.metrics, "train", has_kl):
            columns = [Figure("step", _position(event)), *figures, Figure("time", _duration(event))]
            heading, row, rest = _fitted(columns, width)
            if heading != self._heading or self._rows >= _ROWS_PER_HEADING:
                self._heading, self._rows = heading, 0
                yield heading, "bold"
            self._rows += 1
            yield row, ""
            yield from ((line, "dim") for line in _wrapped("", rest, len(_position(event)), width))
        held_out, start = step_figures(event.metrics, "validation"), f"{_position(event)}{_GAP}validation"
        yield from ((line, "cyan") for line in _wrapped(start, held_out, len(start), width))


def _fitted(columns: Sequence[Figure], width: int) -> tuple[str, str, list[Figure]]:
    """Return the heading, the row, and the figures left out. Labels are shortened first, and components go first."""
    kept, labels = list(columns), dict[str, str]()
    while True:
        names = [x.label if x.is_component else labels.get(x.label, x.label) for x in kept]
        least = [0 if x.label == "step" else _LEAST_WIDTHS.get(x.label, _USUAL_WIDTH) for x in kept]
        sizes = [max(cell_len(name), len(x.text), size) for name, x, size in zip(names, kept, least, strict=True)]
        if sum(sizes) + len(_GAP) * (len(sizes) - 1) <= width or len(kept) == 2:
            break
        if labels:
            kept.remove(next((x for x in reversed(kept) if x.is_component), kept[-2]))
        labels = _SHORT_LABELS
    heading = _GAP.join(" " * (size - cell_len(name)) + name for name, size in zip(names, sizes, strict=True))
    row = _GAP.join(x.text.rjust(size) for x, size in zip(kept, sizes, strict=True))
    return heading, row, [x for x in columns if x not in kept]


def _wrapped(start: str, figures: Sequence[Figure], indent: int, width: int) -> list[str]:
    lines = [start.ljust(indent)] if figures else []
    for text in map(_labelled, figures):
        if cell_len(lines[-1] + _GAP + text) > width and lines[-1].strip():
            lines.append(" " * indent)
        lines[-1] += _GAP + text
    return lines


def _labelled(figure: Figure) -> str:
    return f"{figure.label} {figure.text}"


def _position(event: StepFinished) -> str:
    return f"{event.step:{len(str(event.total_steps))}}/{event.total_steps}"


def _duration(event: StepFinished) -> str:
    seconds = event.metrics.get("timing/train/total_step_time") or 0
    return f"{seconds:.1f} s" if seconds < 99.9 else f"{seconds:.0f} s"
