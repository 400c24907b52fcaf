import os
import shutil
from pathlib import Path
from unittest.mock import patch
from urllib.parse import unquote

import httpx
import pytest
from mlflow.artifacts import download_artifacts

from pawl.components.core import files
from pawl.components.errors import PawlError
from pawl.components.models.files import model_digest
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import FinalModel, Lineage, RewardVersion
from pawl.infra.services.mlflow_server import local_mlflow, tracking_uri
from pawl.infra.tracking.registry import download_champion, promote, register


def finish(path, weights, step=1):
    """Export as a run does, with these bytes for weights."""
    directory = RunDirectory(path)
    with files.replacing_folder(directory.model_folder) as folder:
        (folder / "config.json").write_text("{}")
        (folder / "model.safetensors").write_bytes(weights)
    final = FinalModel(step, model_digest(path / "model"))
    directory.write_lineage(
        Lineage(run_id=path.parent.name, rewards=(RewardVersion(1, None, None),), final_model=final)
    )
    return directory


def fetched(version):
    with patch.dict(os.environ, MLFLOW_TRACKING_URI=tracking_uri()):
        return Path(download_artifacts(f"models:/{version.name}/{version.version}"))


@pytest.fixture
def recipe(recipe_with, tmp_path):
    return recipe_with(f"logging.model_name={tmp_path.name}")


def test_registering_takes_no_space_and_puts_no_weights_in_the_home(recipe, tmp_path, pawl_home):
    directory = finish(tmp_path / "a run, 100% #1", b"first")
    version = register(recipe, directory)
    assert (fetched(version) / "model.safetensors").samefile(directory.model_folder / "model.safetensors")
    assert list(pawl_home.glob("mlflow/**/*.safetensors")) == []
    assert register(recipe, directory).version == version.version


@pytest.mark.parametrize("step", [1, 2])
def test_a_version_keeps_its_files_when_the_runs_model_changes(recipe, tmp_path, step):
    first = register(recipe, finish(tmp_path / "run", b"first"))
    (tmp_path / "run/model/config.json").write_text("edited")
    second = register(recipe, finish(tmp_path / "run", b"second", step))
    assert [(fetched(each) / "model.safetensors").read_bytes() for each in (first, second)] == [b"first", b"second"]
    assert (fetched(first) / "config.json").read_text() == "{}"


def test_a_champion_is_never_another_runs_weights(recipe, tmp_path):
    assert download_champion(recipe, str(tmp_path)) is None
    promote(recipe, register(recipe, finish(tmp_path / "run", b"first")))
    number, folder = download_champion(recipe, str(tmp_path))
    assert (number, Path(folder, "model.safetensors").read_bytes()) == ("1", b"first")
    (tmp_path / "run/model/model.safetensors").write_bytes(b"overwritten")
    with pytest.raises(PawlError, match="version 1, has been changed"):
        download_champion(recipe, str(tmp_path))
    shutil.rmtree(tmp_path / "run")
    register(recipe, finish(tmp_path / "run", b"another"))
    with pytest.raises(PawlError, match="version 1, is no longer in"):
        download_champion(recipe, str(tmp_path))


def test_a_moved_run_is_registered_at_its_new_place(recipe, tmp_path):
    register(recipe, finish(tmp_path / "run", b"first"))
    version = register(recipe, RunDirectory((tmp_path / "run").rename(tmp_path / "moved")))
    assert fetched(version).is_relative_to(tmp_path / "moved")


def test_a_store_that_the_user_chose_gets_a_copy_which_outlasts_the_run(recipe_with, tmp_path):
    recipe = recipe_with(f"logging.experiment={tmp_path.name}", f"logging.mlflow_artifact_location={tmp_path}/store")
    version = register(recipe, finish(tmp_path / "run", b"first"))
    shutil.rmtree(tmp_path / "run")
    assert unquote(version.source).startswith(f"file://{tmp_path}/store/")
    assert (fetched(version) / "model.safetensors").read_bytes() == b"first"


@pytest.mark.slow
def test_the_local_server_serves_only_its_owner_and_another_home_uploads_to_it(recipe_with, tmp_path, monkeypatch):
    with local_mlflow() as server:
        server.wait_until_ready()
        paths = ["api/2.0/mlflow/experiments/search", "graphql", "get-artifact", "api/2.0/mlflow-artifacts/artifacts/a"]
        answers = [httpx.request(verb, f"{server.url}/{path}") for verb in ("GET", "POST", "PUT") for path in paths]
        assert {answer.status_code for answer in answers} == {401}
        assert tracking_uri(server.url) == tracking_uri()

        monkeypatch.setenv("PAWL_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", server.credential)
        store = f"logging.mlflow_tracking_uri={server.url}", "logging.mlflow_artifact_location=mlflow-artifacts:/team"
        recipe = recipe_with(*store, "logging.experiment=remote", "logging.model_name=remote")
        promote(recipe, register(recipe, finish(tmp_path / "run", b"first")))
        shutil.rmtree(tmp_path / "run")
        assert Path(download_champion(recipe, str(tmp_path))[1], "model.safetensors").read_bytes() == b"first"
