"""A run mirrored to a real S3-compatible server, and continued from it in a directory that shares nothing else."""

import shutil
import subprocess
from pathlib import Path

import pytest

from pawl import pipelines
from pawl.components.core.files import files_in
from pawl.components.errors import InputError, PawlError
from tests.runs import PAWL, SETTINGS, assert_same_run, eventually, write_recipe
from tests.servers import seaweedfs

pytestmark = [pytest.mark.storage, pytest.mark.usefixtures("prefect_server", "cluster")]


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    import boto3

    with seaweedfs(tmp_path_factory.mktemp("s3")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        boto3.setup_default_session()
        client = boto3.client("s3")
        client.create_bucket(Bucket="runs")
        yield client


def keys(s3, prefix):
    listed = s3.list_objects_v2(Bucket="runs", Prefix=f"{prefix}/").get("Contents", [])
    return {item["Key"].removeprefix(f"{prefix}/") for item in listed}


def test_a_killed_run_goes_on_from_its_mirror_on_another_machine(toy, unbroken, s3, tmp_path):
    mirror, first, second = "checkpoint.mirror=s3://runs/moved", tmp_path / "first", tmp_path / "second"
    (tmp_path / "elsewhere.py").write_text(Path(toy["environment"]["function"].rpartition(":")[0]).read_text())
    command = [*PAWL, "train", write_recipe(tmp_path, toy), *SETTINGS, "train.steps=1000", mirror, "--run-dir", first]
    command += [f"environment.function={tmp_path}/elsewhere.py:score"]
    with subprocess.Popen(command) as driver:
        eventually(lambda: "rollouts/step-000003.jsonl" in keys(s3, "moved") or driver.poll() is not None, 300)
        driver.kill()

    notes = []
    pipelines.train(toy, *SETTINGS, mirror, run_dir=second, listener=lambda event: notes.append(str(event)))
    assert "Fetching the run" in notes[0]
    assert any(note.startswith(("Replayed", "Continuing")) for note in notes)
    assert_same_run(second, unbroken)
    local = {str(path.relative_to(second)) for path in files_in(second)}
    registered = {name for name in local if name.startswith("registered/")}  # Links for this machine's registry.
    assert registered and local - keys(s3, "moved") == registered | {"report.html"}
    assert not any(key.startswith("journal/step-000001") for key in keys(s3, "moved"))

    with pytest.raises(InputError, match="has 7 steps and"):
        pipelines.train(toy, *SETTINGS, mirror, run_dir=first)
    with pytest.raises(InputError, match="holds another run"):
        pipelines.train(toy, *SETTINGS, mirror, run_dir=shutil.copytree(unbroken, tmp_path / "other"))
    assert pipelines.train(toy, *SETTINGS, mirror, run_dir=tmp_path / "third")["state"] == "finished"
    assert pipelines.verify(tmp_path / "third", replay=False)["faults"] == []

    shutil.rmtree(second / "checkpoints")
    before = keys(s3, "moved")
    with pytest.raises(InputError, match="fewer that are sound"):
        pipelines.train(toy, *SETTINGS, "train.steps=8", mirror, run_dir=second)
    assert keys(s3, "moved") == before


def test_a_mirror_that_is_taken_over_does_not_end_the_run_and_catches_up_later(toy, s3, tmp_path):
    settings, notes = ("train.steps=3", "checkpoint.mirror=s3://runs/{name}"), []

    def take_over(event):
        notes.append(str(event))
        if getattr(event, "step", None) == 1:
            s3.put_object(Bucket="runs", Key="taken/owner", Body=b"another")

    with pytest.raises(PawlError, match="would replace that process"):
        pipelines.train(toy, *settings, run_dir=tmp_path / "taken", listener=take_over)
    assert sum("another process has continued" in note for note in notes) == 1
    assert pipelines.status(tmp_path / "taken")["state"] == "finished"
    assert "model/model.safetensors" not in keys(s3, "taken")
    pipelines.train(toy, *settings, run_dir=tmp_path / "taken")
    assert "model/model.safetensors" in keys(s3, "taken")


def test_a_bucket_that_cannot_be_used_is_refused_before_any_worker_starts(toy, s3, tmp_path):
    with pytest.raises(InputError, match="cannot use s3://absent/x"):
        pipelines.train(toy, "checkpoint.mirror=s3://absent/x", run_dir=tmp_path)


def test_a_prefix_with_the_users_own_objects_is_refused(toy, s3, tmp_path):
    s3.put_object(Bucket="runs", Key="mine/model/config.json", Body=b"mine")
    with pytest.raises(InputError, match="mine/model exists, and Pawl did not write it"):
        pipelines.train(toy, "checkpoint.mirror=s3://runs/mine", run_dir=tmp_path / "run")
    assert keys(s3, "mine") == {"model/config.json"}
