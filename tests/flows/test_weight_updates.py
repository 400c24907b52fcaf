"""Weights on their way to the engine, and engines that fail."""

import psutil
import pytest

from pawl import pipelines
from pawl.components.errors import PawlError
from tests.runs import SETTINGS, assert_same_run, descendants, engine_python, untimed_metrics

pytestmark = [pytest.mark.asynchronous, pytest.mark.usefixtures("prefect_server", "cluster")]


@pytest.mark.parametrize("way", ["rollout.engine.weight_transport=files", "resources.colocate=false"])
def test_files_and_a_broadcast_bring_what_shared_memory_does(toy, unbroken, tmp_path, way):
    pipelines.train(toy, *SETTINGS, way, run_dir=tmp_path)
    assert_same_run(tmp_path, unbroken)
    assert not list(tmp_path.glob(".weights-*"))


def test_the_probe_notices_an_update_that_does_nothing(toy, tmp_path):
    python = engine_python(tmp_path, "load_weights = lambda self, bucket, load=Engine.load_weights: "
    "load(self, {name: self.model.weights()[name] for name in bucket})")  # fmt: skip
    with pytest.raises(PawlError, match="Replica 0 of the builtin engine does not agree with the trainer"):
        pipelines.train(toy, f"rollout.engine.python={python}", "train.optimizer.lr=3e-2", run_dir=tmp_path / "run")
    assert untimed_metrics(tmp_path / "run")[-1]["step"] == 1


def test_a_replica_that_hangs_in_mid_generation_is_replaced_alone(toy, tmp_path):
    hang = f"time.sleep(999 * (self._version == 2 and not __import__('os').system('mkdir {tmp_path}/once 2>&-')))"
    python = engine_python(tmp_path, f"step = lambda self, step=Engine.step: {hang} or step(self)")
    notes, engines = [], {}

    def listener(event):
        notes.append(str(event))
        if hasattr(event, "step"):
            engines[event.step] = {x.pid for x in descendants(psutil.Process(), "ray::PawlEngine")}

    settings = f"rollout.engine={{replicas: 2, timeout: 15, python: {python}}}"
    pipelines.train(toy, settings, run_dir=tmp_path / "run", listener=listener)
    assert sum("engine pool" in note for note in notes) == 1
    assert (len(engines[2]), len(engines[3]), len(engines[2] & engines[3])) == (2, 2, 1)
    assert all(step["train/token_mult_prob_error"] < 1.001 for step in untimed_metrics(tmp_path / "run")[1:])
