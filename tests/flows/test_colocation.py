"""Models that share a device: in one process, all resident, or taking turns as they do on a GPU that is too small."""

import psutil
import pytest

from pawl import pipelines
from pawl.components.errors import OutOfMemoryError
from pawl.infra.pools import colocation, run_pools
from pawl.infra.pools.pool import Pool
from pawl.infra.workers.trainer import TrainerWorker
from tests.runs import SETTINGS, assert_same_run, descendants

pytestmark = [pytest.mark.gpu_path, pytest.mark.usefixtures("prefect_server", "cluster")]
APART = "rollout.engine.weight_transport=files"


@pytest.fixture
def small_gpu(monkeypatch):
    """`small_gpu(size)` has the driver treat the CPU as a GPU of so many bytes, and lists the turns that it gives."""

    def install(size):
        def fit(recipe, models, teachers, placement, longest):  # Ray sends this by value.
            from pawl.infra.pools.sizing import describe_layout, fits_together

            return fits_together(describe_layout(recipe, models, teachers, placement, longest), size)

        def call(pool, method, *arguments):
            if method is colocation._take_turn:
                turns.append((pool.name, *arguments))
            return real(pool, method, *arguments)

        turns, real = [], Pool.call
        monkeypatch.setattr("pawl.infra.cluster.placement.Placement.shares_gpus", True)
        monkeypatch.setattr(colocation, "_fits", fit)
        monkeypatch.setattr(Pool, "call", call)
        return turns

    return install


def test_trainer_and_engine_are_one_process_and_nothing_sleeps_when_all_fits(toy, unbroken, tmp_path, small_gpu):
    turns, notes, workers = small_gpu(10**9), [], set()

    def listener(event):
        notes.append(str(event))
        workers.update(x.cmdline()[0].partition(".")[0] for x in descendants(psutil.Process(), "ray::Pawl"))

    pipelines.train(toy, *SETTINGS, run_dir=tmp_path, listener=listener)
    assert "ray::PawlTrainer" in workers and "ray::PawlEngine" not in workers
    assert not turns and not any("take turns" in note for note in notes)
    assert_same_run(tmp_path, unbroken)


@pytest.mark.parametrize("overrides", [(), (APART,)], ids=["one", "two"])
def test_taking_turns_changes_no_bit(toy, unbroken, tmp_path, small_gpu, overrides):
    turns, notes = small_gpu(10**5), []
    pipelines.train(toy, *SETTINGS, *overrides, run_dir=tmp_path, listener=notes.append)
    expected = [("trainer", "none"), ("engine", "none")] if overrides else [("trainer", "sample"), ("trainer", "train")]
    assert all(turns.count(turn) >= 7 for turn in expected)
    assert any("take turns" in str(note) for note in notes)
    assert_same_run(tmp_path, unbroken)


def test_ranks_of_a_sharded_trainer_each_feed_their_own_engine(toy, tmp_path, small_gpu):
    ranks = *SETTINGS, "train.steps=3", "train.backend.workers=2", "rollout.engine.replicas=2"
    pipelines.train(toy, *ranks, APART, run_dir=tmp_path / "apart")
    turns = small_gpu(10**5)
    pipelines.train(toy, *ranks, run_dir=tmp_path / "together")
    assert {name for name, _ in turns} == {"trainer"}
    assert_same_run(tmp_path / "together", tmp_path / "apart")


def test_when_the_estimate_proves_too_low_the_models_take_turns(toy, unbroken, tmp_path, small_gpu, monkeypatch):
    turns, notes, call_learners = small_gpu(10**9), [], run_pools.Pools.call_learners

    def too_little_for_step_2(self, method, *arguments):
        if method is TrainerWorker.train and arguments[0].batch.step == 2 and not self.colocation.takes_turns:
            raise OutOfMemoryError("Out of memory while training.")
        return call_learners(self, method, *arguments)

    monkeypatch.setattr(run_pools.Pools, "call_learners", too_little_for_step_2)
    pipelines.train(toy, *SETTINGS, run_dir=tmp_path, listener=notes.append)
    assert sum("Memory ran out, so the models will take turns" in str(note) for note in notes) == 1
    assert turns
    assert_same_run(tmp_path, unbroken)
