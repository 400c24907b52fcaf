"""Dead workers, damaged files, a full disk and requests to stop, each caused for real."""

import shutil
import subprocess

import psutil
import pytest
from mlflow import MlflowClient
from prefect.states import Cancelling

from pawl import pipelines
from pawl.components.core.handles import RunHandle
from pawl.components.errors import PawlError, RunStoppedError
from pawl.infra.driver.session import Session
from pawl.infra.services.mlflow_server import tracking_uri
from tests.runs import (
    PAWL,
    SETTINGS,
    assert_same_run,
    descendants,
    eventually,
    finished_stages,
    flow_runs,
    prefect_client,
    write_recipe,
)

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")


def kill(worker):
    descendants(psutil.Process(), f"ray::Pawl{worker}")[-1].kill()


@pytest.mark.recovery
def test_dead_workers_are_replaced_and_damage_is_repaired_while_the_run_goes_on(toy, unbroken, tmp_path):
    notes, sampled = [], {}

    def damage_journal():
        next(tmp_path.glob("journal/step-000005/score-*/group-*")).write_bytes(b"")
        kill("Trainer")

    harm = {2: lambda: kill("Trainer"), 4: lambda: kill("Grader"), 5: damage_journal}

    def listener(event):
        notes.append(str(event))
        if hasattr(event, "step"):
            for entry, finished in finished_stages(tmp_path, "generate").items():
                assert sampled.setdefault(entry, finished) == finished
            harm.pop(event.step, lambda: None)()

    pipelines.train(toy, *SETTINGS, "logging.experiment=harmed", run_dir=tmp_path, listener=listener)
    assert_same_run(tmp_path, unbroken)
    assert len(sampled) == 7
    for told in ("trainer pool", "grader pool", "Replayed step 2", "journal of step 5 is damaged"):
        assert any(told in note for note in notes), told
    client = MlflowClient(tracking_uri())
    (run,) = client.search_runs([client.get_experiment_by_name("harmed").experiment_id])
    assert sorted(point.step for point in client.get_metric_history(run.info.run_id, "train/loss")) == [*range(1, 8)]


@pytest.mark.slow
def test_an_engine_on_a_device_of_its_own_is_replaced_alone(toy, unbroken, tmp_path):
    notes = []

    def listener(event):
        notes.append(str(event))
        if getattr(event, "step", None) == 1:
            kill("Engine")

    pipelines.train(toy, *SETTINGS, "resources.colocate=false", run_dir=tmp_path, listener=listener)
    assert_same_run(tmp_path, unbroken)
    assert [note for note in notes if "Recovering" in note] == [
        "Lost a worker of the engine pool. Recovering (1 of 5)."
    ]


@pytest.mark.slow
def test_restarts_are_bounded(toy, tmp_path):
    (tmp_path / "reward.py").write_text(
        "import os\ndef score(p, c, row):\n    os.kill(os.getppid(), 9)\n    return 0\n"
    )
    notes, settings = [], (f"environment.function={tmp_path}/reward.py:score", "resources.max_restarts=2")
    with pytest.raises(PawlError, match=r"Gave up after 2 restarts.*grader pool died"):
        pipelines.train(toy, *settings, run_dir=tmp_path / "run", listener=notes.append)
    assert sum("Recovering" in str(note) for note in notes) == 2


@pytest.mark.slow
def test_cancel_and_the_time_budget_save_and_stop_and_a_damaged_checkpoint_is_passed_over(
    toy, unbroken, tmp_path, prefect_server
):
    run_dir, notes = tmp_path / "stopped", []
    with pytest.raises(RunStoppedError, match="must_save_by"):
        pipelines.train(toy, *SETTINGS, "checkpoint.must_save_by=00:00:00:01", run_dir=run_dir)
    assert pipelines.status(run_dir).items() >= {"state": "stopped", "step": 1, "checkpoints": [1]}.items()

    def cancel_after_step_4(event):
        if getattr(event, "step", None) == 4:
            with prefect_client(prefect_server) as client:
                client.set_flow_run_state(flow_runs(prefect_server, "stopped")[-1].id, Cancelling())
            eventually(lambda: Session.of(RunHandle(str(run_dir))).context.stop.reason)

    with pytest.raises(RunStoppedError, match="cancelled in Prefect"):
        pipelines.train(toy, *SETTINGS, run_dir=run_dir, listener=cancel_after_step_4)
    assert pipelines.status(run_dir)["checkpoints"] == [1, 3, 4]
    assert [run.state_name for run in flow_runs(prefect_server, "stopped")] == ["Cancelled", "Cancelled"]

    next(run_dir.glob("checkpoints/step-000004/*.safetensors")).unlink()
    pipelines.train(toy, *SETTINGS, run_dir=run_dir, listener=lambda event: notes.append(str(event)))
    assert "checkpoint of step 4 cannot be used" in notes[0]
    assert "Continuing from the checkpoint of step 3." in notes
    assert_same_run(run_dir, unbroken)


@pytest.mark.slow
def test_a_full_disk_is_reported_and_loses_nothing(toy, unbroken, tmp_path):
    """The disk is a small tmpfs in a mount namespace of the test's own. It holds one checkpoint but not two."""
    if (
        not shutil.which("unshare")
        or subprocess.run(["unshare", "-rm", "mount", "-t", "tmpfs", "x", tmp_path]).returncode
    ):
        pytest.skip("needs mount namespaces")
    (tmp_path / "disk").mkdir()
    command = [*PAWL, "train", write_recipe(tmp_path, toy), *SETTINGS, "--run-dir", "disk/run"]
    script = 'mount -t tmpfs -o size=1100k x disk && "$@"; status=$?; cp -a disk/run saved; exit $status'
    full = subprocess.run(["unshare", "-rm", "sh", "-c", script, "sh", *command], cwd=tmp_path, capture_output=True)
    assert (full.returncode, b"Traceback" in full.stderr) == (1, False), full.stderr
    assert b"The disk is full" in full.stderr
    assert 3 <= pipelines.status(tmp_path / "saved")["step"] < 7
    pipelines.train(toy, *SETTINGS, run_dir=tmp_path / "saved")
    assert_same_run(tmp_path / "saved", unbroken)
