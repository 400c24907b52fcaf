"""A real run on two Megatron ranks, of which one is killed."""

import psutil
import pytest
import torch

from pawl import pipelines
from tests.megatron_families import saved_family
from tests.runs import SETTINGS, assert_same_run, descendants, final_weights, untimed_metrics
from tests.tiny import tiny_tokenizer

pytestmark = [pytest.mark.megatron, pytest.mark.usefixtures("prefect_server", "cluster")]
STAGES = (*SETTINGS, "train.backend={type: megatron, workers: 2, pipeline_parallel: 2}", "logging.register=false")


@pytest.fixture(scope="module")
def unbroken(toy, tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("unbroken")
    pipelines.train(toy, *STAGES, run_dir=run_dir)
    return run_dir


def test_the_engine_samples_from_the_weights_that_are_trained(unbroken):
    _, *steps = untimed_metrics(unbroken)
    assert [step["step"] for step in steps] == list(range(1, 8))
    assert all(step["train/token_mult_prob_error"] < 1.001 for step in steps)


def test_killing_a_rank_restarts_the_group_and_loses_no_step(toy, unbroken, tmp_path):
    notes = []

    def listener(event):
        notes.append(str(event))
        if getattr(event, "step", None) == 5:
            descendants(psutil.Process(), "ray::PawlTrainer")[-1].kill()

    pipelines.train(toy, *STAGES, run_dir=tmp_path, listener=listener)
    assert_same_run(tmp_path, unbroken)
    assert {"Continuing from the checkpoint of step 3.", "Replayed step 5."} <= set(notes)


def test_one_plain_process_exports_a_checkpoint(unbroken, tmp_path):
    pipelines.export(unbroken, tmp_path / "model")
    torch.testing.assert_close(final_weights(tmp_path), final_weights(unbroken), atol=0, rtol=0)


def test_a_hybrid_mixture_samples_in_the_trainer_and_replays_its_routes(toy, tmp_path):
    tiny_tokenizer().save_pretrained(model := saved_family(tmp_path, "nemotron_h"))
    backend = "train.backend={type: megatron, workers: 2, expert_parallel: 2}", "rollout.engine.type=megatron"
    routing = "model.router_replay=true", "model.load_balancing_coef=0.01", "model.router_bias_update_rate=0.001"
    settings = f"model.name={model}", "train.steps=2", "logging.register=false", *backend, *routing
    pipelines.check(toy, *settings)
    pipelines.train(toy, *settings, run_dir=tmp_path / "run")
    steps = [step for step in untimed_metrics(tmp_path / "run") if step["step"]]
    assert len(steps) == 2
    for step in steps:
        assert step["train/token_mult_prob_error"] < 1.001 and step["train/router_mismatch"] < 0.05
        assert step["train/load_balancing_loss"] > 0.5
