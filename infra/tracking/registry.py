"""MLflow's model registry: finished models with the hashes of what made them, and which one is the champion.

With the local store, a version refers to files in its run directory. They are hard links to those of `model/`, in a
folder named after their hash, so they take no space, and stay as they are when more training replaces `model/`.
"""

import re
import shutil
from pathlib import Path
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.artifacts import download_artifacts
from mlflow.entities import Run
from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException
from mlflow.utils.file_utils import local_file_uri_to_path

from pawl.components.config.schema import Recipe
from pawl.components.core import files
from pawl.components.errors import PawlError
from pawl.components.models.files import model_digest
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.environment import patient_mlflow
from pawl.infra.services.mlflow_server import mlflow_folder
from pawl.infra.services.mlflow_store import connect
from pawl.infra.tracking.mlflow_run import find_or_create_run, has_server, lineage_tags

CHAMPION = "champion"
_DIGEST_TAG = "pawl.sha256.final_model"


def register(recipe: Recipe, directory: RunDirectory) -> ModelVersion:
    """Register the run's final model. A second call for the same run and weights returns the existing version."""
    client = connect(recipe.logging.mlflow_tracking_uri)
    name = recipe.logging.model_name or re.sub("[/:]", "-", directory.path.name)
    final = directory.read_lineage().final_model
    assert final is not None
    run = find_or_create_run(client, recipe.logging, directory)
    for version in client.search_model_versions(f"run_id = '{run.info.run_id}'"):
        if version.name == name and version.tags.get(_DIGEST_TAG) == final.sha256 and not _is_gone(version):
            return version
    source = _store(client, run, directory, f"{files.step_name(final.step)}-{final.sha256[:12]}")
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    tags = lineage_tags(directory) | {_DIGEST_TAG: final.sha256, "pawl.step": str(final.step)}
    return client.create_model_version(name, source, run.info.run_id, tags)


def download_champion(recipe: Recipe, folder: str) -> tuple[str, str] | None:
    """Return the champion's version and a folder with its files, or None if there is none yet.

    The files are fetched into `folder` unless they are on this machine. They are only to be read.
    """
    client, name = connect(recipe.logging.mlflow_tracking_uri), str(recipe.logging.model_name)
    try:
        number = client.get_registered_model(name).aliases.get(CHAMPION)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    if number is None:
        return None
    version = client.get_model_version(name, number)
    subject = f"The champion of {name}, version {number},"
    advice = "Put it back, or move or remove the alias in MLflow."
    path = _local_path(version.source)
    if _is_gone(version):
        raise PawlError(f"{subject} is no longer in {path}. {advice}")
    if path is None:
        with patient_mlflow():
            path = Path(download_artifacts(version.source, dst_path=folder, tracking_uri=client.tracking_uri))
    if _DIGEST_TAG in version.tags and model_digest(path) != version.tags[_DIGEST_TAG]:
        raise PawlError(f"{subject} has been changed in {version.source} since it was registered. {advice}")
    return str(number), str(path)


def promote(recipe: Recipe, version: ModelVersion) -> None:
    connect(recipe.logging.mlflow_tracking_uri).set_registered_model_alias(version.name, CHAMPION, version.version)


def _store(client: MlflowClient, run: Run, directory: RunDirectory, label: str) -> str:
    """Store the model under a name that no other weights will get, and return its URI."""
    artifacts = _local_path(run.info.artifact_uri)
    if has_server(client) or artifacts is None or not artifacts.resolve().is_relative_to(mlflow_folder().resolve()):
        with patient_mlflow():
            client.log_artifacts(run.info.run_id, str(directory.model_folder), f"models/{label}")
        return f"{run.info.artifact_uri}/models/{label}"
    kept = directory.path / "registered" / label
    if not kept.is_dir():
        with files.replacing_folder(kept) as draft:
            shutil.copytree(directory.model_folder, draft, copy_function=_link_weights, dirs_exist_ok=True)
    return kept.as_uri()


def _link_weights(source: str, target: str) -> None:
    """Link a file of weights. The small files are copied, since people edit those in place."""
    if source.endswith(".safetensors"):
        files.link_or_copy(Path(source), Path(target))
    else:
        shutil.copy2(source, target)


def _local_path(uri: str | None) -> Path | None:
    return Path(local_file_uri_to_path(uri)) if uri and urlsplit(uri).scheme in ("", "file") else None


def _is_gone(version: ModelVersion) -> bool:
    path = _local_path(version.source)
    return path is not None and not path.is_dir()
