"""The Prefect sink: an artifact for each step, with its metrics and a few samples, and a link to the run's report."""

import re
from collections.abc import Callable
from pathlib import Path
from uuid import UUID

from prefect import get_client
from prefect.client.schemas.actions import ArtifactCreate

from pawl.components.report.page import PAGE_NAME, is_report
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.tracking.base import RunStatus, StepReport, page_link

_SHOWN = (
    *(f"train/{name}" for name in ("reward", "loss", "accuracy", "lr", "grad_norm", "entropy", "kl_penalty")),
    *("train/critic/loss", "train/critic/explained_var", "train/token_mult_prob_error", "train/truncation_rate"),
    *("train/kd_loss", "train/teacher_gap", "validation/kd_loss", "validation/teacher_gap"),
    *("validation/accuracy", "validation/reward", "validation/loss", "timing/train/total_step_time"),
)
_SAMPLES = 3
_LONGEST_TEXT = 2000


class PrefectSink:
    name = "Prefect"

    def __init__(self, directory: RunDirectory, mlflow_link: Callable[[], str | None]) -> None:
        self._directory = directory
        self._mlflow_link = mlflow_link

    def open(self) -> None:
        self._client = get_client(sync_client=True).__enter__()

    def log(self, report: StepReport) -> None:
        page = step_page(report, self._mlflow_link())
        artifact = ArtifactCreate(
            type="markdown", description=f"Step {report.step}", data=page, flow_run_id=report.flow_run_id
        )
        self._client.create_artifact(artifact)

    def close(self, outcome: RunStatus) -> None:
        try:
            page, flow_run = self._directory.path / PAGE_NAME, self._directory.read_state().flow_run
            if outcome == "FINISHED" and flow_run and is_report(page):
                note = report_note(page, self._mlflow_link())
                self._client.create_artifact(
                    ArtifactCreate(type="markdown", key="report", data=note, flow_run_id=UUID(flow_run))
                )
        finally:
            self._client.__exit__(None, None, None)


def report_note(page: Path, mlflow_link: str | None) -> str:
    """Return the way to a run's report. The link leads to MLflow, since no web page may link to a local file."""
    link = [f"[Open the report]({page_link(mlflow_link)}) in MLflow."] if mlflow_link else []
    return "\n\n".join([*link, "The run's directory has it as a file:", _verbatim(str(page))])


def step_page(report: StepReport, mlflow_link: str | None) -> str:
    parts = [f"[This run in MLflow]({mlflow_link})"] if mlflow_link else []
    rows = (f"| `{name}` | {report.metrics[name]:.6g} |" for name in _SHOWN if name in report.metrics)
    parts.append("\n".join(["| Metric | Value |", "|---|---|", *rows]))
    for row in report.examples[:_SAMPLES]:
        heading = "Not graded" if row["reward"] is None or row.get("error") else f"Reward {row['reward']:g}"
        parts += [f"### {heading}", _verbatim(row["prompt"]), _verbatim(row["completion"])]
    return "\n\n".join(parts)


def _verbatim(text: str) -> str:
    """Fence text as code, since a model may write Markdown, HTML, or a character that PostgreSQL refuses."""
    text = re.sub("[\0\ud800-\udfff]", "\N{REPLACEMENT CHARACTER}", text[:_LONGEST_TEXT])
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"
