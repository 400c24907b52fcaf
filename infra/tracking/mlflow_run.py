"""The one MLflow run that belongs to a run directory, however often that is continued."""

import os
import warnings
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Run

from pawl.components.storage import locks
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.mlflow_server import mlflow_folder, tracking_uri

_TAGGED_FILES = 10  # lineage.json has them all.

# What MLflow's own dependencies warn it of is nothing that a user can act on.
warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"mlflow\.")


def connect() -> MlflowClient:
    mlflow_folder().mkdir(parents=True, exist_ok=True)
    with locks.lock(mlflow_folder() / "create.lock"):  # Two runs must not both create the tables.
        return MlflowClient(tracking_uri())


def lineage_tags(directory: RunDirectory) -> dict[str, str]:
    lineage = directory.lineage()
    hashes = lineage["hashes"] | {"validation data": lineage["validation_data"]}
    hashes |= {"reward code": lineage["reward_code"][-1]["sha256"]}
    tags: dict[str, Any] = {"run_id": lineage["run_id"], "run_dir": directory.path}
    tags |= {f"sha256.{name.replace(' ', '_')}": digest for name, digest in hashes.items()}
    for role, origins in lineage["data_sources"].items():
        for number, origin in enumerate(origins[:_TAGGED_FILES]):
            tags |= {f"data.{role}{f'.{number}' * (len(origins) > 1)}.{name}": value for name, value in origin.items()}
    tags |= {f"parent.{name}": lineage.get("parent", {}).get(name) for name in ("run_id", "step")}
    return {f"pawl.{name}": str(value) for name, value in tags.items() if value is not None}


def find_or_create_run(client: MlflowClient, experiment_name: str, directory: RunDirectory) -> Run:
    with locks.lock(mlflow_folder() / "create.lock"):
        experiment_id = _experiment_id(client, experiment_name)
    known = client.search_runs([experiment_id], f"tags.`pawl.run_id` = '{directory.lineage()['run_id']}'")
    return known[0] if known else client.create_run(experiment_id, None, lineage_tags(directory), directory.path.name)


def _experiment_id(client: MlflowClient, name: str) -> str:
    if experiment := client.get_experiment_by_name(name):
        return experiment.experiment_id
    # Without a server to choose, MLflow would put artifacts in the current folder.
    has_server = "MLFLOW_TRACKING_URI" in os.environ and not tracking_uri().startswith("sqlite")
    location = None if has_server else (mlflow_folder() / "artifacts").as_uri()
    # Without the tag, the UI opens the experiment on its pages for tracing, which are empty.
    return client.create_experiment(name, location, {"mlflow.experimentKind": "finetuning"})
