"""Whole sweeps, against the same runs trained alone."""

import json
import subprocess

import pytest

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.errors import InputError, RunStoppedError
from tests.runs import PAWL, SETTINGS, assert_same_run, eventually, read_lines, write_recipe
from tests.tiny import write_rows

COUNTING = """
def score(prompt, completion, row):
    with open({calls!r}, "a") as calls:
        calls.write(".")
    return completion.count(row["digit"]) / 3
"""


def states(result):
    return {run["name"]: (run["state"], run["step"]) for run in result["runs"]}


def counting(folder):
    (folder / "counting.py").write_text(COUNTING.format(calls=str(folder / "calls")))
    return f"environment.function={folder / 'counting.py'}:score"


@pytest.mark.workflow
def test_runs_share_what_they_have_in_common_and_equal_a_run_alone(toy, unbroken, tmp_path, capsys):
    folder, given = tmp_path / "sweep", [x for x in SETTINGS if not x.startswith("train.steps")]
    given.append(counting(tmp_path))
    pipelines.sweep(toy, *given, "train.steps=1", {"train.optimizer.lr": [0.1]}, run_dir=folder)
    assert len((tmp_path / "calls").read_text()) == 6 + 32 + 6

    result = pipelines.sweep(toy, *given, "train.steps=4,7", run_dir=folder)
    assert states(result) == {"run": ("finished", 1), "steps-4": ("finished", 4), "steps-7": ("finished", 7)}
    assert_same_run(folder / "steps-7", unbroken)
    # Steps 2 to 7 were graded once, and so were the validations of steps 2, 4, 6 and 7.
    assert len((tmp_path / "calls").read_text()) == 44 + 6 * 32 + 4 * 6
    assert result["differing"] == ["train.steps", "train.optimizer.lr"]

    capsys.readouterr()
    assert main(["status", str(folder)]) == 0
    heading, *rows = (line.split() for line in capsys.readouterr().out.splitlines()[:4])
    assert heading[:5] == ["RUN", "steps", "lr", "STATE", "STEP"]
    reward = read_lines(unbroken / "metrics.jsonl")[-1]["train/reward"]
    assert rows[2][:6] == ["steps-7", "7", "0.003", "finished", "7/7", f"{reward:.3f}"]
    assert main(["status", str(folder / "steps-7"), str(unbroken), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["differing"] == ["environment.function"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train.optimizer.lr=1e-6,-1"], "With train.optimizer.lr=-1"),
        (["train.optimizer.lr=1e-6,0.000001"], "the same run"),
        (["seed=0,1", "checkpoint.mirror=s3://bucket/runs"], "{name}"),
        (["seed=0,1", "--metric", "train/reward"], "--halve-at"),
    ],
)
def test_a_bad_sweep_is_refused_and_writes_nothing(toy, tmp_path, capsys, arguments, message):
    assert main(["sweep", write_recipe(tmp_path, toy), *arguments, "--run-dir", str(tmp_path / "sweep")]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "sweep").exists()


@pytest.mark.workflow
def test_the_files_of_the_last_combination_are_checked_before_the_first_trains(toy, tmp_path, prefect_server):
    with pytest.raises(InputError, match=r"absent\.jsonl"):
        pipelines.sweep(toy, f"data.train={toy['data']['train']},{tmp_path}/absent.jsonl", run_dir=tmp_path / "sweep")
    assert not (tmp_path / "sweep").exists()


@pytest.mark.slow
def test_halving_survives_a_kill_and_changes_no_run(toy, unbroken, tmp_path):
    folder, rates = tmp_path / "sweep", "train.optimizer.lr=0,3e-3"
    lines = read_lines(unbroken / "metrics.jsonl")
    assert lines[2]["train/lr"] > 0
    command = ["sweep", write_recipe(tmp_path, toy), *SETTINGS, rates, "--run-dir", str(folder), "--halve-at", "2"]
    command += ["--metric", "train/lr", "--goal", "max"]
    with subprocess.Popen([*PAWL, *command]) as killed:
        eventually(lambda: killed.poll() is not None or (folder / "lr-3e-3/rollouts/step-000001.jsonl").exists(), 600)
        killed.kill()
    assert main(command) == 0
    assert states(pipelines.status(folder)) == {"lr-0": ("dropped", 2), "lr-3e-3": ("finished", 7)}
    assert_same_run(folder / "lr-3e-3", unbroken)

    pipelines.train(folder / "lr-0/recipe.yaml", run_dir=folder / "lr-0")
    assert states(pipelines.status(folder))["lr-0"] == ("finished", 7)


@pytest.mark.slow
def test_a_failed_run_leaves_the_others_and_a_stop_ends_them_all(toy, tmp_path, prefect_server, cluster):
    (tmp_path / "own.py").write_text("def bad(completion):\n    return 1 / (len(completion) * 0)\n")
    rewards = f"environment.function={tmp_path}/own.py:bad,{toy['environment']['function']}"
    result = pipelines.sweep(toy, rewards, "train.steps=1", run_dir=tmp_path / "a")
    assert [run["state"] for run in result["runs"]] == ["failed", "finished"]
    assert "ZeroDivisionError" in result["runs"][0]["error"]

    with pytest.raises(RunStoppedError, match="must_save_by"):
        pipelines.sweep(toy, "seed=0,1", "checkpoint.must_save_by=00:01", run_dir=tmp_path / "b")
    assert states(pipelines.status(tmp_path / "b")) == {"seed-0": ("stopped", 1), "seed-1": ("waiting", 0)}


@pytest.mark.slow
def test_offline_runs_share_the_reference_of_every_step(toy, tmp_path, prefect_server, cluster):
    rows = [{"prompt": f"{letter} 1", "chosen": "1", "rejected": "7"} for letter in "abcdefgh"]
    recipe = {name: toy[name] for name in ("model", "resources")} | {"algorithm": {"type": "dpo"}}
    recipe |= {
        "data": {"train": str(write_rows(tmp_path / "pairs.jsonl", rows))},
        "train": {"steps": 3, "batch_size": 2},
    }
    pipelines.sweep(recipe, "train.optimizer.lr=0.1,0.01", run_dir=tmp_path / "sweep")
    pipelines.train(recipe, "train.optimizer.lr=0.01", run_dir=tmp_path / "alone")
    assert_same_run(tmp_path / "sweep/lr-0.01", tmp_path / "alone")
    first, second = (sorted(tmp_path.glob(f"sweep/lr-{x}/journal/*/logprob-*/done.json")) for x in (0.1, 0.01))
    assert [one.samefile(other) for one, other in zip(first, second, strict=True)] == [True] * 3
