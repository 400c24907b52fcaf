"""Draws the seconds of a step as bars, split by stage where a system reports them."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.measuring import Result

_COLOURS = {"generate": "#4c9f70", "logprob": "#e0a030", "train": "#3b6fb6"}


def draw_steps(results: Mapping[str, Sequence[Result]], path: Path) -> None:
    """Draw a panel for each workload, whose first result must be Pawl's."""
    figure = Figure((8, 0.4 + 1.5 * len(results)), layout="constrained")
    panels = figure.subplots(len(results), squeeze=False, sharex=True)[:, 0]
    for panel, (title, systems) in zip(panels, results.items(), strict=True):
        bars = panel.barh([x.name for x in systems], [x.seconds for x in systems], color="#b8b8b8")
        panel.bar_label(bars, fmt="%.0f s", padding=3)
        left = 0.0
        for stage, seconds in systems[0].stages.items():
            panel.barh(systems[0].name, seconds, left=left, color=_COLOURS[stage], label=stage)
            left += seconds
        panel.set_title(title, loc="left")
        panel.invert_yaxis()
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False, ncols=len(_COLOURS), loc="upper right")
    panels[-1].set_xlabel("Seconds a GRPO step")
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
