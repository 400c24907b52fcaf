"""Whole pipelines, runs that start from runs, and retraining without a reward."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from prefect import get_client
from prefect.flow_engine import run_flow
from prefect.states import AwaitingRetry
from safetensors.torch import load_file

from pawl import pipelines
from pawl.cli.run_summary import status_lines
from pawl.components.errors import InputError, RunStoppedError
from pawl.components.models.files import find_files, model_digest
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.services.mlflow_store import connect
from pawl.infra.services.prefect_server import reporting_to
from pawl.pipelines import deployments
from tests.runs import SETTINGS, assert_same_run, final_weights, flow_runs, write_recipe
from tests.stages import toy_pipeline, write_pipeline
from tests.tiny import TOY_REWARD, write_rows

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")

KILLED_IN_THE_SECOND_STAGE = """
import os, signal, sys
from pawl import pipelines

def kill(event):
    if getattr(event, "step", 0) == 1 and os.path.islink(f"{sys.argv[2]}/grpo"):
        os.kill(os.getpid(), signal.SIGKILL)

pipelines.pipeline(sys.argv[1], run_dir=sys.argv[2], listener=kill)
"""


def lineage(run_dir):
    return RunDirectory(Path(run_dir)).read_lineage()


def ran(result):
    return [name for name, stage in result["stages"].items() if not stage["reused"]]


@pytest.mark.workflow
def test_only_the_stages_whose_inputs_changed_run_again(toy, tmp_path, prefect_server):
    written = write_pipeline(tmp_path, toy_pipeline(toy, tmp_path), "sft", "grpo", "compare")
    # Prefect and MLflow are asked for these names, so no other test may use them.
    file, folder = Path(written).rename(tmp_path / "changing.yaml"), tmp_path / "changing-stages"

    def run(*overrides, **options):
        return pipelines.pipeline(file, *overrides, run_dir=folder, **options)

    def interrupt(event):
        if event == "Stage grpo (2 of 3)":
            raise KeyboardInterrupt

    with pytest.raises(InputError, match=r"stage grpo: .*absent.jsonl"):
        run("grpo.data.train=absent.jsonl")
    assert not list(folder.glob("versions/sft-*"))
    with pytest.raises(RunStoppedError):
        run(listener=interrupt)
    assert ran(first := run()) == ["grpo", "compare"]
    states = [x.state.name for x in flow_runs(prefect_server, folder.name)]
    assert states == ["Failed", "Cancelled", "Completed"]

    sft, grpo = lineage(folder / "sft"), lineage(folder / "grpo")
    assert grpo.hashes["model"] == model_digest(folder / "sft/model") != sft.hashes["model"]
    assert (grpo.source_runs["model.name"].run_id, grpo.source_runs["model.name"].step) == (sft.run_id, 2)
    assert any(line.startswith("Started from") and sft.run_id in line for line in status_lines(first["stages"]["grpo"]))
    (tracked,) = connect().search_model_versions("name = 'changing-grpo'")
    assert connect().get_run(tracked.run_id).data.tags["pawl.started_from.run_id"] == sft.run_id
    assert first["stages"]["compare"]["metrics"] == pipelines.evaluate(folder / "grpo", against=folder / "sft")

    assert ran(run("checkpoint.every=1")) == []
    assert ran(run("compare.validation.max_rows=3")) == ["compare"]
    weights, version = final_weights(folder / "grpo"), (folder / "grpo").resolve()
    (tmp_path / "reward.py").write_text(TOY_REWARD.replace("/ 3", "* -1"))
    assert ran(run(stage="grpo")) == ["grpo"]
    assert (folder / "grpo").resolve() != version and not (folder / "compare").is_symlink()
    (tmp_path / "reward.py").write_text(TOY_REWARD)
    assert ran(run()) == []
    torch.testing.assert_close(final_weights(folder / "grpo"), weights, atol=0, rtol=0)

    run(stage="sft", results=tmp_path / "results")
    assert ran(run(stage="grpo", results=tmp_path / "results")) == []
    torch.testing.assert_close(load_file(tmp_path / "results/grpo/model.safetensors"), weights, atol=0, rtol=0)


@pytest.mark.slow
def test_a_run_keeps_the_weights_that_it_started_from_when_their_run_goes_on(toy, unbroken, tmp_path):
    source, child, notes = shutil.copytree(unbroken, tmp_path / "source"), tmp_path / "child", []
    settings = (f"model.name={source}", "algorithm.kl_coef=0.1")
    pipelines.train(toy, *settings, "train.steps=1", run_dir=child)
    pipelines.train(toy, *SETTINGS, "train.steps=8", run_dir=source)
    result = pipelines.train(toy, *settings, "train.steps=2", run_dir=child, listener=notes.append)
    assert lineage(child).hashes["model"] == model_digest(unbroken / "model") != model_digest(source / "model")
    assert result["source_runs"]["model.name"]["step"] == 7
    assert any("keeps step 7" in str(note) for note in notes)


@pytest.mark.slow
def test_a_checkpoint_stands_for_its_export_even_once_it_is_pruned(unbroken, tmp_path):
    source = shutil.copytree(unbroken, tmp_path / "source")
    pipelines.export(checkpoint := source / "checkpoints/step-000003", tmp_path / "export")
    assert model_digest(folder := find_files(str(checkpoint), None, "x", True).folder) == model_digest(
        tmp_path / "export"
    )
    shutil.rmtree(checkpoint)
    assert find_files(str(checkpoint), None, "x", True).folder == folder
    with pytest.raises(InputError, match="no checkpoint of step 5"):
        find_files(str(source / "checkpoints/step-000005"), None, "x", True)


@pytest.mark.slow
def test_stages_serve_as_model_reward_model_and_critic_and_equal_runs_by_hand(toy, tmp_path):
    staged, folder = toy_pipeline(toy, tmp_path), tmp_path / "staged"
    staged["stages"]["sft"]["model"] = {"lora": {"rank": 2, "export_merged": False}}
    staged["stages"]["grpo"] |= {
        "algorithm": {"type": "ppo", "critic": {"model": "stage:sft"}},
        "environment": {"type": "reward_model", "model": "stage:rm"},
    }
    result = pipelines.pipeline(write_pipeline(tmp_path, staged, "sft", "dpo", "rm", "grpo"), run_dir=folder)
    used = {"model.name": "dpo", "algorithm.critic.model": "sft", "environment.model": "rm"}
    linked = {key: source["run_id"] for key, source in result["stages"]["grpo"]["source_runs"].items()}
    assert linked == {key: lineage(folder / name).run_id for key, name in used.items()}
    pipelines.export(folder / "sft", tmp_path / "merged")
    pipelines.train(folder / "dpo/recipe.yaml", f"model.name={tmp_path}/merged", run_dir=tmp_path / "by-hand")
    assert_same_run(folder / "dpo", tmp_path / "by-hand")


@pytest.mark.slow
def test_a_killed_pipeline_continues_within_its_stage(toy, tmp_path, prefect_server):
    file, folder = write_pipeline(tmp_path, toy_pipeline(toy, tmp_path), "sft", "grpo"), tmp_path / "killed-stages"
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_SECOND_STAGE, file, folder], timeout=900)
    assert killed.returncode == -signal.SIGKILL
    begun = lineage(folder / "grpo").run_id
    assert ran(result := pipelines.pipeline(file, run_dir=folder)) == ["grpo"]
    assert (result["stages"]["grpo"]["step"], lineage(folder / "grpo").run_id) == (2, begun)
    assert [x.state.name for x in flow_runs(prefect_server, folder.name)] == ["Crashed", "Completed"]


@pytest.mark.slow
def test_a_retry_of_the_served_flow_continues_at_the_failed_stage(toy, tmp_path, prefect_server):
    file, folder = write_pipeline(tmp_path, toy_pipeline(toy, tmp_path), "sft", "grpo"), tmp_path / "staged"
    outage = f"    if not __import__('os').path.exists('{tmp_path}/up'):\n        raise ConnectionError('out')\n"
    head, rest = TOY_REWARD.splitlines(keepends=True)
    (tmp_path / "reward.py").write_text(head + outage + rest)
    with reporting_to(prefect_server):
        failed = deployments.pipeline(file, None, str(folder), return_state=True)
        assert failed.is_failed() and "ConnectionError" in failed.message
        assert pipelines.status(folder / "grpo")["state"] == "failed"
        (tmp_path / "up").touch()
        with get_client(sync_client=True) as client:  # Retry keeps the flow run and its id.
            client.set_flow_run_state(failed.state_details.flow_run_id, AwaitingRetry())
            flow_run = client.read_flow_run(failed.state_details.flow_run_id)
        retried = run_flow(deployments.pipeline, flow_run, flow_run.parameters, return_type="state")
        assert retried.message.startswith("Ran grpo in")
        assert deployments.pipeline(file, None, str(folder), return_state=True).name == "Unchanged"
    assert len(list(folder.glob("versions/[!.]*"))) == 2

    extended = (folder / "grpo").resolve()
    pipelines.train(extended / "recipe.yaml", "train.steps=3", run_dir=extended)
    assert ran(pipelines.pipeline(file, run_dir=folder)) == ["grpo"]
    assert (pipelines.status(folder / "grpo")["step"], pipelines.status(extended)["step"]) == (2, 3)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sft", "dpo", "rm"])
def test_retraining_promotes_the_lower_held_out_loss(name, toy, tmp_path, prefect_server):
    staged = toy_pipeline(toy, tmp_path)
    recipe = staged["stages"][name] | {key: toy[key] for key in ("model", "resources")}
    settings = ["train.steps=6", "train.optimizer.lr=3e-3", f"logging.model_name=offline-{name}"]
    arguments = write_recipe(tmp_path, recipe), settings, str(tmp_path / "runs")
    wrong = {"completion": "xy"} if name == "sft" else {"chosen": "xy", "rejected": "11"}
    with reporting_to(prefect_server):
        states = [deployments.retrain(*arguments, return_state=True) for _ in range(2)]
        write_rows(tmp_path / recipe["data"]["train"], [{"prompt": f"a {n}", **wrong} for n in range(8)])
        states.append(deployments.retrain(*arguments, return_state=True))
    assert [state.name for state in states] == ["Promoted", "Unchanged", "NotPromoted"], states[0].message
    assert "has loss" in states[2].message and "version 1" in states[2].message
    assert int(connect().get_model_version_by_alias(f"offline-{name}", "champion").version) == 1
