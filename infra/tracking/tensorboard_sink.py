"""The TensorBoard sink: metrics, histograms and rollouts, as event files."""

import json
from pathlib import Path

import numpy as np
from torch.utils.tensorboard import SummaryWriter

from pawl.infra.tracking.base import TABLE_COLUMNS, RunStatus, StepReport


class TensorBoardSink:
    name = "TensorBoard"

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def open(self) -> None:
        self._writer = SummaryWriter(str(self._folder))

    def log(self, report: StepReport) -> None:
        for name, value in report.metrics.items():
            self._writer.add_scalar(name, value, report.step)
        for name, histogram in report.histograms.items():
            edges = np.array(histogram.edges)
            centres = np.repeat((edges[:-1] + edges[1:]) / 2, histogram.counts)
            self._writer.add_histogram(name, centres, report.step, bins=edges)
        if report.examples:
            rows = (json.dumps({name: row[name] for name in TABLE_COLUMNS}) for row in report.examples)
            self._writer.add_text("rollouts", "\n".join(f"    {row}" for row in rows), report.step)
        self._writer.flush()

    def close(self, outcome: RunStatus) -> None:
        self._writer.close()
