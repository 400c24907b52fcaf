"""MLflow's model registry: finished models with the hashes of what made them, and which one is the champion."""

import re

from mlflow.entities.model_registry import ModelVersion
from mlflow.exceptions import MlflowException

from pawl.components.recipe.schema import Recipe
from pawl.components.storage import files
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.tracking.mlflow_run import connect, find_or_create_run, lineage_tags

CHAMPION = "champion"


def registered_name(recipe: Recipe, directory: RunDirectory) -> str:
    return recipe.logging.model_name or re.sub("[/:]", "-", directory.path.name)


def register(recipe: Recipe, directory: RunDirectory) -> ModelVersion:
    """A second call for the same run and weights finds the version that the first made."""
    client, name, final = connect(), registered_name(recipe, directory), directory.lineage()["final_model"]
    run = find_or_create_run(client, recipe.logging.experiment, directory)
    for version in client.search_model_versions(f"run_id = '{run.info.run_id}'"):
        if version.name == name and version.tags.get("pawl.sha256.final_model") == final["sha256"]:
            return version
    # A copy, because training the run further replaces its model folder.
    place = f"models/{files.step_name(final['step'])}"
    client.log_artifacts(run.info.run_id, str(directory.model_folder), place)
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_ALREADY_EXISTS":
            raise
    tags = lineage_tags(directory) | {"pawl.sha256.final_model": final["sha256"], "pawl.step": str(final["step"])}
    return client.create_model_version(name, f"{run.info.artifact_uri}/{place}", run.info.run_id, tags)


def download_champion(name: str, folder: str) -> tuple[str, str] | None:
    """The champion's version and the folder that it is now in, or None if there is none yet."""
    from mlflow.artifacts import download_artifacts

    client = connect()
    try:
        number = client.get_registered_model(name).aliases.get(CHAMPION)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        return None
    if number is None:
        return None
    source = client.get_model_version(name, number).source
    return str(number), download_artifacts(source, dst_path=folder, tracking_uri=client.tracking_uri)


def promote(version: ModelVersion) -> None:
    connect().set_registered_model_alias(version.name, CHAMPION, version.version)
