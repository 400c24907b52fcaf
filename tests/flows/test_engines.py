"""A real run through each engine besides the built-in one."""

import psutil
import pytest

from pawl import pipelines
from tests.external_engines import engine_python
from tests.runs import descendants, untimed_metrics

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
LEARNING = "train.steps=8", "train.optimizer.lr=1e-2", "logging.register=false"


def run_with_a_kill(recipe, run_dir, victim, *settings):
    notes = []

    def listener(event):
        notes.append(str(event))
        if getattr(event, "step", None) == 4:
            descendants(psutil.Process(), victim)[-1].kill()

    pipelines.train(recipe, *LEARNING, *settings, run_dir=run_dir, listener=listener)
    _, *steps = untimed_metrics(run_dir)
    assert sum("Recovering" in note for note in notes) == 1
    assert all(step["train/token_mult_prob_error"] < 1.001 for step in steps)
    assert sum(step["train/reward"] for step in steps[-3:]) > 2 * sum(step["train/reward"] for step in steps[:3])


@pytest.mark.megatron
@pytest.mark.parametrize("layout", ["context_parallel: 2", "overlap: true"])
def test_megatron_samples_from_the_weights_that_it_trains(toy, tmp_path, layout):
    backend = f"train.backend={{type: megatron, workers: 2, {layout}}}"
    run_with_a_kill(toy, tmp_path, "ray::PawlTrainer", backend, "rollout.engine.type=megatron")


@pytest.mark.parametrize(
    ("engine", "trainer"),
    [
        pytest.param("vllm", "{type: megatron, workers: 2, pipeline_parallel: 2}", marks=pytest.mark.vllm),
        pytest.param("sglang", "{type: torch, workers: 2}", marks=pytest.mark.sglang),
    ],
)
def test_an_external_engine_follows_a_divided_trainer_and_is_restarted(toy, tmp_path, engine, trainer):
    settings = f"rollout.engine={{type: {engine}, python: {engine_python(engine)}}}", f"train.backend={trainer}"
    run_with_a_kill(toy, tmp_path, f"pawl_engine.cpu.{engine}", *settings, "model.max_length=96")
