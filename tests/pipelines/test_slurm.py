"""Jobs on Slurm: the script by itself, and on a real one-node cluster."""

import json
import os
import subprocess
import sys

import pytest
import yaml

from pawl import pipelines
from pawl.components.errors import InputError
from pawl.pipelines import slurm
from pawl.pipelines.slurm import SlurmOptions
from tests import slurm as servers
from tests.runs import PAWL, eventually, read_lines, write_recipe

AWKWARD = """it's a "run" $(touch pwned) `id` 100%j"""
TOKEN = "hf_" + "t0ken" * 6


@pytest.mark.parametrize("runtime", ["pyxis", "apptainer"])
def test_names_reach_srun_as_the_text_that_they_are(tmp_path, monkeypatch, runtime):
    """Neither runtime is here, so a stand-in for srun writes down its arguments."""
    monkeypatch.chdir(tmp_path)
    options = SlurmOptions(container=AWKWARD, runtime=runtime, mounts=["/data sets"])
    job = slurm.run("grpo-30b-moe-32gpu", run_dir=AWKWARD, options=options, dry_run=True)
    assert {"--nodes=4", "--gpus-per-node=8", f"--job-name={AWKWARD}"} <= set(job["command"]) and not os.listdir()  # noqa: PTH208
    (tmp_path / "srun").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "srun").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "1"}
    given = subprocess.run(
        ["bash", "-c", job["script"]], env=variables, capture_output=True, text=True
    ).stdout.splitlines()
    assert given[-1] == f"{tmp_path}/{AWKWARD}.slurm/job.json" and not (tmp_path / "pwned").exists()
    assert (f"--container-image={AWKWARD}" if runtime == "pyxis" else AWKWARD) in given
    assert any(word.endswith(f"={tmp_path}:{tmp_path},/data sets:/data sets") for word in given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"time": "soon"}, "must look like"),
        ({"time": "4"}, "within --time"),
        ({"mounts": ["/a"]}, "for a --container"),
        ({"container": "x", "mounts": ["/a,b"]}, "comma"),
        ({"sbatch": ["other.sh"]}, "whole options"),
        ({"sbatch": [f"--export=HF_TOKEN={TOKEN}"]}, "holds the value of HF_TOKEN"),
    ],
)
def test_bad_options_are_refused(monkeypatch, options, message):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    with pytest.raises(InputError, match=message):
        slurm.run("grpo-8b-8gpu", options=SlurmOptions(**options), dry_run=True)


def test_a_submission_replaces_only_an_earlier_one(tmp_path, monkeypatch):
    for program, output in (("sbatch", "7"), ("squeue", "")):
        (tmp_path / program).write_text(f"#!/bin/sh\necho {output}")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (mine := tmp_path / "b.slurm/job.sh").parent.mkdir()
    mine.write_text("mine")
    for _ in range(2):
        assert slurm.run("quickstart", "resources.gpus_per_node=0", run_dir=tmp_path / "a")["job_id"] == "7"
    with pytest.raises(InputError, match=r"job\.sh exists already"):
        slurm.run("quickstart", "resources.gpus_per_node=0", run_dir=tmp_path / "b")
    assert list(mine.parent.iterdir()) == [mine] and mine.read_text() == "mine"


@pytest.fixture(scope="module")
def beside(tmp_path_factory):
    with servers.slurm(tmp_path_factory.mktemp("slurm")) as run:
        yield run


@pytest.mark.slurm
def test_a_job_saves_before_its_limit_requeues_and_finishes(toy, beside, tmp_path):
    """Slurm's own clock sends the signal. Once the run is under way, the limit is lowered to bring it about."""
    (tmp_path / "reward.py").write_text(
        "import os, time\ndef score(prompt, completion, row):\n    assert os.environ['HF_TOKEN']\n"
        "    time.sleep(0.25 * ('SLURM_RESTART_COUNT' not in os.environ))\n    return float(len(completion))\n"
    )
    variables, run_dir = os.environ | {"HF_TOKEN": TOKEN, "PAWL_HOME": str(tmp_path / "home")}, tmp_path / AWKWARD
    settings = (
        "environment.function=reward.py:score",
        "train.steps=16",
        "checkpoint.every=100",
        f"data.system_prompt={AWKWARD}",
    )
    command = [
        *PAWL,
        "slurm",
        "run",
        write_recipe(tmp_path, toy),
        *settings,
        "--run-dir",
        AWKWARD,
        "--time=60",
        "--save-seconds=900",
    ]
    submitted = beside(*command, env=variables, cwd=tmp_path)
    assert submitted.returncode == 0, submitted.stderr
    job = submitted.stdout.split()[2].rstrip(".")
    assert "has this run already" in beside(*command, env=variables, cwd=tmp_path).stderr

    def has_ended():
        return not beside("squeue", "--noheader").stdout

    log = tmp_path / f"{AWKWARD}.slurm/log-{job}.txt"
    eventually(lambda: (run_dir / "rollouts/step-000001.jsonl").exists() or has_ended(), 400)
    assert not has_ended(), log.read_text()
    beside("scontrol", "update", f"JobId={job}", "TimeLimit=15")
    eventually(lambda: "Restarts=1" in beside("scontrol", "show", "job", job).stdout or has_ended(), 300)
    beside("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    eventually(has_ended, 600)

    shown = beside("scontrol", "show", "job", job).stdout
    assert "JobState=COMPLETED" in shown and "Restarts=1" in shown, log.read_text()
    assert "Saved the checkpoint of step" in log.read_text() and "Continuing from the checkpoint" in log.read_text()
    assert [line["step"] for line in read_lines(run_dir / "metrics.jsonl")] == [*range(17)]
    assert pipelines.status(run_dir)["metrics"]["train/grader_errors"] == 0
    assert yaml.safe_load((run_dir / "recipe.yaml").read_text())["data"]["system_prompt"] == AWKWARD
    assert not list(tmp_path.rglob("pwned"))
    assert not subprocess.run(["grep", "-rl", TOKEN, tmp_path], capture_output=True).stdout


@pytest.mark.slurm
def test_a_job_that_fails_is_not_requeued(toy, beside, tmp_path):
    command = [*PAWL, "slurm", "run", write_recipe(tmp_path, toy), "data.train=absent.jsonl"]
    job = (
        beside(*command, env=os.environ | {"PAWL_HOME": str(tmp_path / "home")}, cwd=tmp_path)
        .stdout.split()[2]
        .rstrip(".")
    )
    eventually(lambda: not beside("squeue", "--noheader").stdout, 300)
    assert {"JobState=FAILED", "Restarts=0", "ExitCode=2:0"} <= set(
        beside("scontrol", "show", "job", job).stdout.split()
    )
    assert "absent.jsonl" in (tmp_path / f"runs/recipe.slurm/log-{job}.txt").read_text()


@pytest.mark.cluster
def test_the_tasks_of_two_nodes_make_one_cluster(toy, tmp_path):
    """Both are on this machine, and are started as srun would start them."""
    write_recipe(tmp_path, toy | {"resources": {"nodes": 2, "gpus_per_node": 0}, "train": {"steps": 1}})
    job = {"run_dir": str(tmp_path / "run"), "project": str(tmp_path), "interface": "lo", "gpus": "0"}
    (tmp_path / "job.json").write_text(json.dumps(job))
    (tmp_path / "attempt").mkdir()
    variables = os.environ | {"PAWL_ATTEMPT": str(tmp_path / "attempt"), "SLURM_NTASKS": "2", "SLURM_CPUS_ON_NODE": "1"}
    command = [sys.executable, "-m", "pawl.pipelines.slurm_task", tmp_path / "job.json"]
    tasks = [
        subprocess.Popen(command, env=variables | {"SLURM_PROCID": rank, "RAY_AUTH_TOKEN": TOKEN}) for rank in "10"
    ]
    assert [task.wait(600) for task in tasks] == [0, 0] and pipelines.status(tmp_path / "run")["state"] == "finished"
