"""The project that `pawl init` makes, with the real DVC and Git."""

import hashlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pawl import pipelines
from pawl.components.config.data import DataSource
from pawl.components.core.pins import NO_PINS, current_pins, pinned
from pawl.components.errors import InputError
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.lineage import describe_lineage
from pawl.infra.remote.dvc_data import read_repository
from tests.runs import pawl
from tests.teachers import TASKS, task_rows
from tests.tiny import write_rows

GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid")


def run(folder, *command):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def commit(folder):
    run(folder, *GIT, "add", ".")
    run(folder, *GIT, "commit", "-qm", "change")
    return run(folder, "git", "rev-parse", "HEAD").strip()


def repro(folder):
    return re.findall(r"Running stage '(\w+)'", run(folder, "dvc", "repro"))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture(autouse=True)
def own_dvc_state(tmp_path, monkeypatch):
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "dvc-state"))


def test_a_recipe_names_data_by_repository_path_and_revision(recipe_with, tmp_path):
    project = tmp_path / "project"
    pipelines.init(project)
    with pytest.raises(InputError, match=r"recipe\.yaml.* already"):
        pipelines.init(project)
    old_commit, old_md5 = (
        commit(project),
        yaml.safe_load((project / "data/raw.jsonl.dvc").read_text())["outs"][0]["md5"],
    )
    newest = DataSource(repo=str(project), path="data/raw.jsonl")
    with pinned(NO_PINS):
        read_repository(newest)
        pins = current_pins()
    write_rows(project / "data/raw.jsonl", [{"prompt": "new"}])
    run(project, "dvc", "add", "data/raw.jsonl")
    commit(project)
    write_rows(project / "data/raw.jsonl", [{"prompt": "never committed"}])

    def opened(**source):
        source = json.dumps({"repo": str(project), "path": "data/raw.jsonl"} | source)
        return open_inputs(recipe_with(f"data.train={source}"), read_repository)

    assert list(opened().train.parts[0].table) == [{"prompt": "new"}]
    with pinned(pins):  # As a run that began before the branch moved.
        assert len(read_repository(newest)) == 640
    old = opened(revision="HEAD~1")
    assert len(old.train.parts[0].table) == 640
    assert describe_lineage(old).data_sources["train"][0].items() >= {"commit": old_commit, "md5": old_md5}.items()
    for source in ({"revision": "absent"}, {"path": "absent"}, {"repo": str(tmp_path / "absent")}, {"path": "data"}):
        with pytest.raises(InputError, match=r"absent.*cannot be fetched|is a folder"):
            opened(**source)


@pytest.mark.storage
@pytest.mark.usefixtures("prefect_server")
def test_dvc_repro_runs_just_the_stages_that_a_change_affects_and_a_clone_gets_the_same_weights(toy, tmp_path):
    project, clone = tmp_path / "project", tmp_path / "clone"
    assert pawl("init", project).returncode == 0
    edit(project / "recipe.yaml", "HuggingFaceTB/SmolLM2-135M-Instruct", toy["model"]["name"])
    edit(project / "recipe.yaml", "steps: 10", "steps: 2")
    edit(project / "reward.py", "return float(", "return len(completion) / 100 + float(")  # So that it learns.
    weights = Path("model/model.safetensors")
    assert repro(project) == ["prepare", "train", "evaluate"]
    assert repro(project) == []
    first = (project / weights).read_bytes()
    assert first != Path(toy["model"]["name"], weights.name).read_bytes()

    edit(project / "recipe.yaml", "keep: 2", "keep: 3")
    assert repro(project) == []
    edit(project / "recipe.yaml", "  every: 10", "  every: 10\n  max_rows: 5")
    assert repro(project) == ["evaluate"]
    assert json.loads((project / "metrics.json").read_text())["validation/samples"] == 5
    seen = {first}
    for file, old, new, stages in (
        ("reward.py", "/ 100", "% 3", ["train", "evaluate"]),
        ("recipe.yaml", "1.0e-5", "2.0e-5", ["train", "evaluate"]),
        ("data/raw.jsonl", "apples", "pears", ["prepare", "train", "evaluate"]),
    ):
        edit(project / file, old, new)
        assert repro(project) == stages
        seen.add((project / weights).read_bytes())
    assert len(seen) == 4

    run(project, "dvc", "remote", "add", "--default", "local", tmp_path / "remote")
    run(project, "dvc", "push")
    commit(project)
    run(tmp_path, "git", "clone", "-q", project, clone)
    run(clone, "dvc", "pull", "data/raw.jsonl")
    assert repro(clone) == ["prepare", "train"]  # The model is the same, so its score in Git still holds.
    assert (clone / weights).read_bytes() == (project / weights).read_bytes()
    assert run(clone, "git", "status", "--porcelain") == ""
    run(clone, "rm", "-rf", "model", ".dvc/cache")
    run(clone, "dvc", "pull")
    assert (clone / weights).read_bytes() == (project / weights).read_bytes()


@pytest.mark.storage
@pytest.mark.usefixtures("prefect_server")
def test_the_xtoken_project_versions_its_matrix_and_the_run_records_it(school, tmp_path):
    pipelines.init(project := tmp_path / "project", "xtoken")
    write_rows(project / "data/raw.jsonl", [row for task in TASKS for row in task_rows(task)])
    edit(project / "recipe.yaml", "distilbert/distilgpt2", school[0]["model"]["name"])
    edit(project / "recipe.yaml", "HuggingFaceTB/SmolLM2-360M-Instruct", school[1]["foreign"])
    edit(project / "recipe.yaml", "steps: 20", "steps: 3")
    assert (repro(project), repro(project)) == (["projection", "distil", "evaluate"], [])
    stages, matrix = yaml.safe_load((project / "dvc.lock").read_text())["stages"], project / "projection.safetensors"
    assert stages["projection"]["outs"][0]["md5"] == hashlib.md5(matrix.read_bytes()).hexdigest()
    (lineage,) = (json.loads(path.read_text()) for path in project.glob("runs/*/lineage.json"))
    assert lineage["hashes"]["projection matrix of teacher 0"] == hashlib.sha256(matrix.read_bytes()).hexdigest()
    assert json.loads((project / "metrics.json").read_text())["difference/loss/mean"] < 0


@pytest.mark.storage
@pytest.mark.usefixtures("prefect_server")
def test_dvc_repro_runs_just_the_changed_stages_of_a_pipeline_even_without_their_runs(toy, tmp_path):
    pipelines.init(project := tmp_path / "project", "pipeline")
    file = project / "pipeline.yaml"
    edit(file, "HuggingFaceTB/SmolLM2-135M-Instruct", toy["model"]["name"])
    edit(file, "steps: 10", "steps: 1")
    edit(project / "reward.py", "return float(", "return len(completion) / 100 + float(")  # So that it learns.
    assert (repro(project), repro(project)) == (["prepare", "sft", "dpo", "grpo", "compare"], [])
    dpo, first = (
        pipelines.status(project / "runs/pipeline/dpo"),
        (project / "results/grpo/model.safetensors").read_bytes(),
    )

    (project / "runs").rename(tmp_path / "elsewhere")  # A clone has the results, but not the runs.
    edit(file, "lr: 1.0e-5", "lr: 1.0e-3")
    assert repro(project) == ["grpo", "compare"]
    assert (project / "results/grpo/model.safetensors").read_bytes() != first
    assert sorted(path.name for path in project.glob("runs/pipeline/*")) == ["compare", "grpo", "versions"]
    source = pipelines.status(project / "runs/pipeline/grpo")["source_runs"]["model.name"]
    lineage = json.loads((tmp_path / "elsewhere/pipeline/dpo/lineage.json").read_text())
    assert (source["run_id"], source["step"]) == (lineage["run_id"], dpo["step"])
    assert "difference/reward/mean" in json.loads((project / "results/compare/metrics.json").read_text())
