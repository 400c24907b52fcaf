"""The report of one step, and the interface of the sinks that receive it."""

from dataclasses import dataclass, field
from typing import Literal, Protocol
from uuid import UUID

from pawl.components.metrics.summary import Histogram
from pawl.components.records import Row
from pawl.components.report.page import PAGE_NAME

RunStatus = Literal["FINISHED", "FAILED", "KILLED"]
TABLE_COLUMNS = ("group_id", "prompt", "completion", "reward", "advantage", "finish_reason", "error")


def page_link(mlflow_run: str) -> str:
    """Return the address at which MLflow's UI shows a run's HTML report, given the address of the run."""
    return f"{mlflow_run}/artifacts/{PAGE_NAME}"


@dataclass(frozen=True)
class StepReport:
    step: int
    metrics: dict[str, float]
    histograms: dict[str, Histogram] = field(default_factory=dict)
    examples: list[Row] = field(default_factory=list)
    flow_run_id: UUID | None = None

    def table(self) -> dict[str, list[object]]:
        """Return the examples as a table, by column."""
        columns: dict[str, list[object]] = {name: [row[name] for row in self.examples] for name in TABLE_COLUMNS}
        return {"step": [self.step] * len(self.examples), **columns}


class Sink(Protocol):
    """A destination for reports, called from one background thread. A method may raise or hang without harm."""

    name: str

    def open(self) -> None: ...

    def log(self, report: StepReport) -> None: ...

    def close(self, outcome: RunStatus) -> None: ...
