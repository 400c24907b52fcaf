"""The MLflow sink: the recipe as parameters, metrics, histograms as pictures and counts, and tables of rollouts."""

import json
import math
import re
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

from mlflow.entities import Metric, Param, RunTag
from PIL import Image, ImageDraw

from pawl.components.config.schema import Recipe
from pawl.components.config.section import as_mapping, flatten
from pawl.components.core import files
from pawl.components.metrics.sample_scores import with_display_names
from pawl.components.metrics.summary import Histogram
from pawl.components.report.page import PAGE_NAME, is_report
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.services.mlflow_server import mlflow_ui
from pawl.infra.services.mlflow_store import connect
from pawl.infra.tracking.base import RunStatus, StepReport, page_link
from pawl.infra.tracking.mlflow_run import find_or_create_run, lineage_tags

_IN_EVERY_STEP = "timing/train/total_step_time"
_DESCRIPTION = "mlflow.note.content"
_OPENING_SECONDS = 60
_STEPS_PER_TABLE = 200  # MLflow rewrites a table to append to it, so none may grow without end.
_LONGEST_NAME = 230
_LONGEST_VALUE = 6000
_WIDTH, _HEIGHT, _MARGIN = 480, 270, 30  # Of a histogram's picture, in pixels.


def accepted_name(name: str) -> str:
    """Return a name that MLflow accepts. An altered name gets a hash, so that different names stay different."""
    safe = re.sub(r"[^\w./ -]|(?<=/)[/.]|/$", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{files.digest_of(name)[:8]}"


def shows_histograms(step: int) -> bool:
    """Choose every step up to 100, every tenth up to 1,000, and so on, as MLflow's pages list all of a run's files."""
    return step % 10 ** max(len(str(step)) - 2, 0) == 0


class MlflowSink:
    name = "MLflow"

    def __init__(self, recipe: Recipe, directory: RunDirectory) -> None:
        self._recipe = recipe
        self._directory = directory
        self._link: str | None = None
        self._tried_opening = threading.Event()
        self._logged: set[int] | None = None  # The steps that MLflow has, or None if it must be asked.
        self._table: dict[str, Any] = {}  # The newest file of rollouts, by its name.

    def link(self) -> str | None:
        """Return the URL of the run's page, once the sink has tried to open. Any thread may call this."""
        self._tried_opening.wait(_OPENING_SECONDS)
        self._tried_opening.set()
        return self._link

    def open(self) -> None:
        logging = self._recipe.logging
        try:
            self._client = connect(logging.mlflow_tracking_uri)
            run = find_or_create_run(self._client, logging, self._directory)
            self._run_id = run.info.run_id
            self._route = f"#/experiments/{run.info.experiment_id}/runs/{self._run_id}"
            self._link = f"{mlflow_ui(logging.mlflow_tracking_uri)}/{self._route}"
        finally:
            self._tried_opening.set()
        self._client.update_run(self._run_id, "RUNNING", logging.mlflow_run_name)

        settings = flatten(as_mapping(self._recipe))
        values = {accepted_name(key): str(value)[:_LONGEST_VALUE] for key, value in settings.items()}
        stored = run.data.params  # Parameters cannot change, so a later value becomes a tag.
        changed = {f"changed.{key}": value for key, value in values.items() if stored.get(key, value) != value}
        self._client.log_batch(
            self._run_id,
            params=[Param(key, value) for key, value in values.items() if key not in stored],
            tags=[RunTag(key, value) for key, value in (lineage_tags(self._directory) | changed).items()],
        )
        self._client.log_artifact(self._run_id, str(self._directory.recipe_file))

    def log(self, report: StepReport) -> None:
        step = report.step
        if not self._log_metrics(report):
            return
        if report.histograms and shows_histograms(step):
            for name, histogram in report.histograms.items():
                picture = _draw_histogram(name, histogram)
                self._client.log_image(self._run_id, picture, key=name, step=step, synchronous=True)
            counts = {name: {"counts": x.counts, "edges": x.edges} for name, x in report.histograms.items()}
            self._client.log_dict(self._run_id, counts, f"histograms/{files.step_name(step)}.json")
        if report.examples:
            self._log_examples(report)

    def close(self, outcome: RunStatus) -> None:
        self._catch_up(before=None)
        self._client.log_artifact(self._run_id, str(self._directory.lineage_file))
        self._client.set_terminated(self._run_id, outcome)
        if outcome == "FINISHED" and is_report(page := self._directory.path / PAGE_NAME):
            self._client.log_artifact(self._run_id, str(page))
            if _DESCRIPTION not in self._client.get_run(self._run_id).data.tags:  # The user may have written one.
                # The link has no host, since the local UI's port can change.
                self._client.set_tag(self._run_id, _DESCRIPTION, f"[Open the report]({page_link(self._route)})")

    def _log_examples(self, report: StepReport) -> None:
        """Add the examples to a table. `log_table` fetches all earlier rows, so it only starts or reopens a table."""
        first = report.step - (report.step - 1) % _STEPS_PER_TABLE
        name, by_column = f"rollouts/from-{files.step_name(first)}.json", report.table()
        if name not in self._table:
            self._client.log_table(self._run_id, by_column, name)
            with tempfile.TemporaryDirectory() as folder:
                stored = Path(self._client.download_artifacts(self._run_id, name, folder))
                self._table = {name: json.loads(stored.read_bytes())}
            return
        table = self._table[name]
        rows = zip(*(by_column[column] for column in table["columns"]), strict=True)
        table["data"] += [[None if isinstance(x, float) and not math.isfinite(x) else x for x in row] for row in rows]
        self._client.log_text(self._run_id, json.dumps(table), name)

    def _log_metrics(self, report: StepReport) -> bool:
        """Send the step's metrics. Return False, and send nothing, if MLflow has the step already."""
        logged = self._logged
        if logged is None or report.step - 1 not in logged:
            logged = self._catch_up(before=report.step)
        if report.step in logged:
            return False
        self._logged = None  # If the call fails, it is not known whether the points arrived.
        self._send(report.step, report.metrics)
        logged.add(report.step)
        self._logged = logged
        return True

    def _catch_up(self, before: int | None) -> set[int]:
        """Send from `metrics.jsonl` what MLflow missed while it was down or the driver was dead."""
        logged = {point.step for point in self._client.get_metric_history(self._run_id, _IN_EVERY_STEP)}
        for line in self._directory.metrics.read():
            step = line.pop("step")
            if step not in logged and (before is None or step < before):
                self._send(step, {name: value for name, value in with_display_names(line).items() if value is not None})
                logged.add(step)
        return logged

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(self._run_id, [Metric(accepted_name(k), v, now, step) for k, v in metrics.items()])


def _draw_histogram(title: str, histogram: Histogram) -> Image.Image:
    """Draw a histogram as a picture, since MLflow has no histogram type. Pillow takes a millisecond."""
    image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
    canvas = ImageDraw.Draw(image)
    floor, bar_width = _HEIGHT - _MARGIN, (_WIDTH - 2 * _MARGIN) / len(histogram.counts)
    for index, count in enumerate(histogram.counts):
        if count:
            left, top = _MARGIN + index * bar_width, floor - count / max(histogram.counts) * (floor - 1.5 * _MARGIN)
            canvas.rectangle((left, top, left + bar_width - 2, floor), "steelblue")
            canvas.text((left + bar_width / 2, top - 3), str(count), "black", anchor="ms")
    canvas.line((_MARGIN, floor, _WIDTH - _MARGIN, floor), "black")
    for index in range(0, len(histogram.edges), 5):
        canvas.text((_MARGIN + index * bar_width, floor + 6), f"{histogram.edges[index]:.3g}", "black", anchor="mt")
    canvas.text((_WIDTH / 2, 8), title, "black", anchor="mt")
    return image
