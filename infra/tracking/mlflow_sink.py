"""MLflow: the recipe as parameters, metrics, histograms as pictures and counts, and tables of rollouts."""

import os
import re
import time
import warnings
from dataclasses import asdict

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag

from pawl.components.recipe.keys import as_mapping, flatten
from pawl.components.recipe.schema import Recipe
from pawl.components.storage import files, locks
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.mlflow_server import mlflow_folder, tracking_uri
from pawl.infra.tracking.base import Outcome, StepReport
from pawl.infra.tracking.histogram_picture import draw_histogram

# What MLflow's own dependencies warn it of is nothing that a user can act on.
warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"mlflow\.")

_STEPS_PER_TABLE = 200  # MLflow rewrites a table to append to it, so none may grow without end.
_LONGEST_NAME = 230
_LONGEST_VALUE = 6000


def accepted_name(name: str) -> str:
    """A name that MLflow takes. One that had to change gets a hash, so that different names stay different."""
    safe = re.sub(r"[^\w./ -]|(?<=/)[/.]|/$", "_", name, flags=re.ASCII)[:_LONGEST_NAME]
    return name if safe == name else f"{safe}-{files.digest_of(name)[:8]}"


class MlflowSink:
    name = "MLflow"

    def __init__(self, recipe: Recipe, directory: RunDirectory) -> None:
        self._recipe = recipe
        self._directory = directory

    def open(self) -> None:
        mlflow_folder().mkdir(parents=True, exist_ok=True)
        with locks.lock(mlflow_folder() / "create.lock"):  # Two runs must not both create tables or the experiment.
            self._client = MlflowClient(tracking_uri())
            experiment_id = self._experiment_id()
        # A continued run is the same MLflow run.
        lineage = self._directory.lineage() or {}
        identity = self._directory.state()["run_id"]
        known = self._client.search_runs([experiment_id], f"tags.`pawl.run_id` = '{identity}'")
        tags = {"pawl.run_id": identity, "pawl.run_dir": str(self._directory.path)}
        tags |= {f"pawl.sha256.{name}": digest for name, digest in lineage["hashes"].items()}
        run = known[0] if known else self._client.create_run(experiment_id, None, tags, self._directory.path.name)
        self._run_id = run.info.run_id
        self._client.update_run(self._run_id, "RUNNING")

        settings = flatten(as_mapping(self._recipe))
        values = {accepted_name(key): str(value)[:_LONGEST_VALUE] for key, value in settings.items()}
        stored = run.data.params  # Parameters cannot change, so a later value becomes a tag.
        self._client.log_batch(
            self._run_id,
            params=[Param(key, value) for key, value in values.items() if key not in stored],
            tags=[RunTag(f"changed.{key}", value) for key, value in values.items() if stored.get(key, value) != value],
        )
        self._client.log_artifact(self._run_id, str(self._directory.path / "recipe.yaml"))

    def log(self, report: StepReport) -> None:
        now, step = int(time.time() * 1000), report.step
        metrics = [Metric(accepted_name(name), value, now, step) for name, value in report.metrics.items()]
        self._client.log_batch(self._run_id, metrics)
        for name, histogram in report.histograms.items():
            self._client.log_image(self._run_id, draw_histogram(name, histogram), key=name, step=step, synchronous=True)
        if report.histograms:
            counts = {name: asdict(histogram) for name, histogram in report.histograms.items()}
            self._client.log_dict(self._run_id, counts, f"histograms/{files.step_name(step)}.json")
        if report.examples:
            first = step - (step - 1) % _STEPS_PER_TABLE
            self._client.log_table(self._run_id, report.table(), f"rollouts/from-{files.step_name(first)}.json")

    def close(self, outcome: Outcome) -> None:
        self._client.set_terminated(self._run_id, outcome)

    def _experiment_id(self) -> str:
        name = self._recipe.logging.experiment
        if experiment := self._client.get_experiment_by_name(name):
            return experiment.experiment_id
        # Without a server to choose, MLflow would put artifacts in the current folder.
        has_server = "MLFLOW_TRACKING_URI" in os.environ and not tracking_uri().startswith("sqlite")
        location = None if has_server else (mlflow_folder() / "artifacts").as_uri()
        # Without the tag, the UI opens the experiment on its pages for tracing, which are empty.
        return self._client.create_experiment(name, location, {"mlflow.experimentKind": "finetuning"})
