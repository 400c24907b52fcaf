"""MLflow: the recipe as parameters, metrics, histograms as pictures and counts, and tables of rollouts."""

import re
import threading
import time
from dataclasses import asdict

from mlflow.entities import Metric, Param, RunTag

from pawl.components.recipe.keys import as_mapping, flatten
from pawl.components.recipe.schema import Recipe
from pawl.components.storage import files
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.mlflow_server import mlflow_ui
from pawl.infra.tracking.base import Outcome, StepReport
from pawl.infra.tracking.histogram_picture import draw_histogram
from pawl.infra.tracking.mlflow_run import connect, find_or_create_run, lineage_tags

_IN_EVERY_STEP = "timing/train/total_step_time"
_OPENING_SECONDS = 60
_STEPS_PER_TABLE = 200  # MLflow rewrites a table to append to it, so none may grow without end.
_LONGEST_NAME = 230
_LONGEST_VALUE = 6000


def accepted_name(name: str) -> str:
    """A name that MLflow takes. One that had to change gets a hash, so that different names stay different."""
    safe = re.sub(r"[^\w./ -]|(?<=/)[/.]|/$", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{files.digest_of(name)[:8]}"


def shows_histograms(step: int) -> bool:
    """Each step up to 100, each tenth up to 1,000, and so on, since MLflow's pages list every file of a run."""
    return step % 10 ** max(len(str(step)) - 2, 0) == 0


class MlflowSink:
    name = "MLflow"

    def __init__(self, recipe: Recipe, directory: RunDirectory) -> None:
        self._recipe = recipe
        self._directory = directory
        self._link: str | None = None
        self._tried_opening = threading.Event()
        self._logged: set[int] | None = None  # The steps that MLflow has, or None if it must be asked.

    def link(self) -> str | None:
        """To the run's page. May be called from any thread."""
        self._tried_opening.wait(_OPENING_SECONDS)
        self._tried_opening.set()
        return self._link

    def open(self) -> None:
        try:
            self._client = connect()
            run = find_or_create_run(self._client, self._recipe.logging.experiment, self._directory)
            self._run_id = run.info.run_id
            self._link = f"{mlflow_ui()}/#/experiments/{run.info.experiment_id}/runs/{self._run_id}"
        finally:
            self._tried_opening.set()
        self._client.update_run(self._run_id, "RUNNING")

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
                picture = draw_histogram(name, histogram)
                self._client.log_image(self._run_id, picture, key=name, step=step, synchronous=True)
            counts = {name: asdict(histogram) for name, histogram in report.histograms.items()}
            self._client.log_dict(self._run_id, counts, f"histograms/{files.step_name(step)}.json")
        if report.examples:
            first = step - (step - 1) % _STEPS_PER_TABLE
            self._client.log_table(self._run_id, report.table(), f"rollouts/from-{files.step_name(first)}.json")

    def close(self, outcome: Outcome) -> None:
        self._catch_up(before=None)
        self._client.log_artifact(self._run_id, str(self._directory.lineage_file))
        self._client.set_terminated(self._run_id, outcome)

    def _log_metrics(self, report: StepReport) -> bool:
        """Returns False if MLflow has the step already."""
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
                self._send(step, {name: value for name, value in line.items() if value is not None})
                logged.add(step)
        return logged

    def _send(self, step: int, metrics: dict[str, float]) -> None:
        now = int(time.time() * 1000)
        self._client.log_batch(self._run_id, [Metric(accepted_name(k), v, now, step) for k, v in metrics.items()])
