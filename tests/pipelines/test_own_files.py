"""Whole runs replace only what Pawl wrote, and are never taken for another recipe's."""

import pytest

from pawl import pipelines
from pawl.components.core.files import files_in
from pawl.components.errors import InputError
from tests.runs import write_recipe

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("prefect_server", "cluster")]


def test_the_users_files_outlast_an_output_and_a_longer_run(toy, tmp_path):
    run_dir, output, notes = tmp_path / "run", tmp_path / "out", []
    with pytest.raises(InputError, match="holds the run itself"):
        pipelines.train(toy, run_dir=run_dir, output=run_dir)
    assert not run_dir.exists()

    def add_notes(event):
        output.mkdir(exist_ok=True)
        (output / "notes.txt").write_text("mine")

    pipelines.train(toy, "train.steps=1", run_dir=run_dir, output=output, listener=add_notes)
    assert (output / "notes.txt").read_text() == "mine"
    assert (output / "model.safetensors").read_bytes() == (run_dir / "model/model.safetensors").read_bytes()

    (run_dir / "model/README.md").write_text("mine")
    (run_dir / "model/generation_config.json").write_text('{"top_k": 3}')
    pipelines.train(toy, "train.steps=2", run_dir=run_dir, listener=notes.append)
    kept = {path.name: path.read_text() for path in files_in(run_dir / "kept")}
    assert kept == {"README.md": "mine", "generation_config.json": '{"top_k": 3}'}
    assert any("files that Pawl did not write" in str(note) for note in notes)
    assert pipelines.verify(run_dir, replay=False)["faults"] == []


def test_two_recipes_with_one_file_name_do_not_share_a_run(toy, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.py").write_text("def other(prompt, completion, row):\n    return len(completion)\n")
    other = {"environment": {"type": "python", "function": f"{tmp_path}/other.py:other"}}
    for name in "ab":
        (tmp_path / name).mkdir()
    first, second = write_recipe(tmp_path / "a", toy), write_recipe(tmp_path / "b", toy | other)
    pipelines.train(first, "train.steps=1")
    before = {path: path.read_bytes() for path in files_in(tmp_path / "runs")}

    with pytest.raises(InputError, match="run of another recipe"):
        pipelines.train(second, "train.steps=2", output="out")
    with pytest.raises(InputError, match="was trained with another reward"):
        pipelines.train(second, "train.steps=1", run_dir="runs/recipe", output="out")
    assert pipelines.train(first, "train.steps=1", "checkpoint.keep=9")["state"] == "finished"
    assert {path: path.read_bytes() for path in files_in(tmp_path / "runs")} == before
    assert not (tmp_path / "out").exists()
