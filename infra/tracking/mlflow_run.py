"""The MLflow run of a run directory. It stays the same however often the run is continued."""

import warnings
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.entities import Experiment, LifecycleStage, Run
from mlflow.store.db.db_types import DATABASE_ENGINES
from mlflow.utils.uri import get_uri_scheme

from pawl.components.config.logging import LoggingSettings
from pawl.components.core import locks
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.services.mlflow_server import local_artifacts, mlflow_folder

_TAGGED_FILES = 10  # lineage.json has them all.

# A user cannot act on the warnings that MLflow gets from its dependencies.
warnings.filterwarnings("ignore", category=DeprecationWarning, module=r"mlflow\.")


def has_server(client: MlflowClient) -> bool:
    """Return whether the client talks to a service, and not directly to a database or a folder."""
    kind = get_uri_scheme(client.tracking_uri)
    return client.tracking_uri == "databricks" or kind not in ("", "file", *DATABASE_ENGINES)


def lineage_tags(directory: RunDirectory) -> dict[str, str]:
    """Return the MLflow tags that identify a run's inputs and its parent."""
    lineage = directory.read_lineage()
    hashes = lineage.hashes | {"validation data": lineage.validation_data, "reward code": lineage.rewards[-1].sha256}
    tags: dict[str, Any] = {"run_id": lineage.run_id, "run_dir": directory.path}
    tags |= {f"sha256.{name.replace(' ', '_')}": digest for name, digest in hashes.items()}
    for role, origins in lineage.data_sources.items():
        for index, origin in enumerate(origins[:_TAGGED_FILES]):
            prefix = f"data.{role}.{index}" if len(origins) > 1 else f"data.{role}"
            tags |= {f"{prefix}.{name}": value for name, value in origin.items()}
    for key, source in lineage.source_runs.items():
        prefix = "started_from" if key == "model.name" else f"source_runs.{key}"
        tags |= {f"{prefix}.run_id": source.run_id, f"{prefix}.step": source.step, f"{prefix}.run_dir": source.run_dir}
    if lineage.parent:
        tags |= {"parent.run_id": lineage.parent.run_id, "parent.step": lineage.parent.step}
    return {f"pawl.{name}": str(value) for name, value in tags.items() if value is not None}


def find_or_create_run(client: MlflowClient, settings: LoggingSettings, directory: RunDirectory) -> Run:
    with locks.lock(mlflow_folder() / "create.lock"):
        experiment_id = _experiment_id(client, settings)
    known = client.search_runs([experiment_id], f"tags.`pawl.run_id` = '{directory.read_lineage().run_id}'")
    name = settings.mlflow_run_name or directory.path.name
    return known[0] if known else client.create_run(experiment_id, None, lineage_tags(directory), name)


def _experiment_id(client: MlflowClient, settings: LoggingSettings) -> str:
    if experiment := client.get_experiment_by_name(settings.experiment):
        if experiment.lifecycle_stage == LifecycleStage.ACTIVE:
            return experiment.experiment_id
        _free_name(client, experiment)
    if location := settings.mlflow_artifact_location:
        location = location if urlsplit(location).scheme else Path(location).expanduser().absolute().as_uri()
    elif not has_server(client):  # MLflow would put artifacts in the current folder.
        location = local_artifacts().as_uri()
    # Without the tag, the UI opens the experiment on its pages for tracing, which are empty.
    return client.create_experiment(settings.experiment, location, {"mlflow.experimentKind": "finetuning"})


def _free_name(client: MlflowClient, deleted: Experiment) -> None:
    """Rename a deleted experiment to free its name. Restoring the experiment would bring back all its runs."""
    client.restore_experiment(deleted.experiment_id)  # Only an active one can be renamed.
    try:
        client.rename_experiment(deleted.experiment_id, f"{deleted.name} (deleted {deleted.experiment_id})")
    finally:
        client.delete_experiment(deleted.experiment_id)
