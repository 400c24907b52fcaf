"""A run that is stopped, killed or broken goes on to the same place as one that never was."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest
import ray

from pawl import pipelines
from pawl.components.errors import InputError, PawlError
from tests.runs import (
    PAWL,
    SETTINGS,
    assert_same_run,
    eventually,
    finished_stages,
    flow_runs,
    read_lines,
    untimed_metrics,
    write_recipe,
)

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
# Counts its calls in a file, and hangs at the call that a file names. It must never wake: the grader of a killed
# driver lives a moment longer, and would go on to the next call.
PAUSING_REWARD = """
import pathlib, time
HERE = pathlib.Path(__file__).parent

def score(prompt, completion, row):
    with (HERE / "calls").open("a") as calls:
        calls.write(".")
    if (HERE / f"pause-{(HERE / 'calls').stat().st_size}").exists():
        time.sleep(600)
    return completion.count(row["digit"]) / 3
"""


@pytest.mark.recovery
def test_the_same_command_continues_after_sigterm_and_sigkill(toy, unbroken, tmp_path, prefect_server):
    """The driver is a process of its own, and uses existing Ray and Prefect servers named in its environment."""
    (tmp_path / "reward.py").write_text(PAUSING_REWARD)
    run_dir, calls = tmp_path / "continued", tmp_path / "calls"
    reward = (f"environment.function={tmp_path}/reward.py:score", "environment.timeout=100")
    command = [*PAWL, "train", write_recipe(tmp_path, toy), "--run-dir", run_dir, *SETTINGS, *reward]
    servers = {"RAY_ADDRESS": ray.get_runtime_context().gcs_address, "PREFECT_API_URL": f"{prefect_server.url}/api"}
    servers["PREFECT_API_AUTH_STRING"] = prefect_server.credential
    environment = os.environ | servers | {"PAWL_HOME": str(tmp_path / "home")}
    calls.touch()

    @contextmanager
    def paused_at(call):
        (tmp_path / f"pause-{call}").touch()
        with subprocess.Popen(command, env=environment) as driver:
            try:
                eventually(lambda: calls.stat().st_size == call or driver.poll() is not None, 300)
                yield driver
            finally:
                driver.kill()

    # A step makes 32 calls and a validation 6. Stop at the first call of step 2, before any checkpoint.
    with paused_at(6 + 32 + 1) as driver:
        assert pipelines.status(run_dir)["state"] == "running"
        with pytest.raises(InputError, match="in use"):
            pipelines.train(toy, *SETTINGS, run_dir=run_dir)
        driver.terminate()
        assert driver.wait(120) == 75
    assert pipelines.status(run_dir).items() >= {"state": "stopped", "step": 1, "checkpoints": [1]}.items()

    # Kill it at the first call of step 6's validation: that step is trained and saved, but not finished.
    with paused_at(3 * 6 + 6 * 32 + 1 + 1) as driver:
        eventually(lambda: pipelines.status(run_dir)["checkpoints"] == [1, 3, 6])
        driver.send_signal(signal.SIGKILL)
    assert pipelines.status(run_dir)["step"] == 5

    finished = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    assert "checkpoint of step 6" in finished.stdout
    assert_same_run(run_dir, unbroken)
    assert calls.stat().st_size == 5 * 6 + 7 * 32 + 2  # Only the two interrupted calls were made again.
    assert not (tmp_path / "home/prefect").exists()
    assert [run.state_name for run in flow_runs(prefect_server, "continued")] == ["Cancelled", "Crashed", "Completed"]


@pytest.mark.slow
def test_a_broken_reward_stops_the_run_and_its_fixed_form_reuses_the_samples(toy, unbroken, tmp_path):
    source, run_dir = tmp_path / "reward.py", tmp_path / "run"
    settings = (*SETTINGS, f"environment.function={source}:score")
    working = "def score(prompt, completion, row):\n    return completion.count(row['digit']) / 3\n"
    source.write_text(working)
    pipelines.train(toy, *settings, "train.steps=2", run_dir=run_dir)

    source.write_text("def score(prompt, completion, row):\n    return row['typo']\n")
    with pytest.raises(PawlError, match=r"All 32 gradings of step 3 failed.*KeyError: 'typo' \(reward\.py, line 2\)"):
        pipelines.train(toy, *settings, run_dir=run_dir)
    assert pipelines.status(run_dir)["state"] == "failed"
    sampled, unchanged = finished_stages(run_dir, "generate"), []

    def compare_at_step_3(event):  # Later checkpoints prune the journal.
        if getattr(event, "step", None) == 3:
            unchanged.append(finished_stages(run_dir, "generate") == sampled)

    source.write_text(working + "# Fixed.\n")
    pipelines.train(toy, *settings, run_dir=run_dir, listener=compare_at_step_3)
    assert unchanged == [True]
    assert_same_run(run_dir, unbroken)
    assert '"from_step": 3' in (run_dir / "lineage.json").read_text()


def test_a_finished_run_is_left_alone(toy, unbroken):
    notes, exported = [], (unbroken / "model/model.safetensors").stat().st_mtime_ns
    assert pipelines.train(toy, *SETTINGS, run_dir=unbroken, listener=notes.append)["state"] == "finished"
    assert "finished already" in notes[0]
    assert (unbroken / "model/model.safetensors").stat().st_mtime_ns == exported


@pytest.mark.slow
def test_failed_gradings_are_counted_and_pushed_down(toy, tmp_path):
    (tmp_path / "reward.py").write_text("def score(p, c, row):\n    return {'size': len(c) + 0 / (c[:1] < 'n')}\n")
    pipelines.train(toy, "train.steps=1", f"environment.function={tmp_path}/reward.py:score", run_dir=tmp_path / "run")
    rows, line = read_lines(tmp_path / "run/rollouts/step-000001.jsonl"), untimed_metrics(tmp_path / "run")[1]
    graded = [row for row in rows if not row["error"]]
    assert 0 < line["train/grader_errors"] == len(rows) - len(graded)
    assert line["train/rewards/size"] == sum(row["reward"] for row in graded) / len(graded)
    assert line["train/global_valid_toks"] == sum(len(row["token_ids"]) - row["prompt_length"] for row in rows)
    for failed in (row for row in rows if row["error"]):
        assert failed["advantage"] == min(row["advantage"] for row in rows if row["group_id"] == failed["group_id"])
    assert any(row["advantage"] < 0 for row in rows if row["error"])
    assert sum(row["advantage"] for row in rows) == pytest.approx(0, abs=1e-5)
