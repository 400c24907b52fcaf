"""Whole runs of a mixture of experts with router replay and load balancing."""

import pytest

from pawl import pipelines
from pawl.components.errors import PawlError
from pawl.components.storage.journal import Journal
from tests.mixtures import family_module
from tests.runs import assert_same_run, read_lines
from tests.tiny import tiny_tokenizer

pytestmark = [pytest.mark.algorithms, pytest.mark.usefixtures("prefect_server", "cluster")]


@pytest.fixture
def mixture(tmp_path):
    """The override that makes the toy's model a mixture of experts."""
    family_module("glm4_moe").save_pretrained(tmp_path / "model")
    tiny_tokenizer().save_pretrained(tmp_path / "model")
    return f"model.name={tmp_path / 'model'}"


def test_a_run_with_replay_continues_as_if_unbroken(toy, mixture, tmp_path):
    settings = mixture, "train.batch_size=16", "algorithm.kl_coef=0.1", "validation.every=1"
    settings += "model.router_replay=true", "model.load_balancing_coef=0.01", "model.router_bias_update_rate=0.01"
    pipelines.train(toy, *settings, "train.steps=2", run_dir=tmp_path / "unbroken")
    for steps in (1, 2):
        pipelines.train(toy, *settings, f"train.steps={steps}", run_dir=tmp_path / "continued")
    assert_same_run(tmp_path / "continued", tmp_path / "unbroken")

    last = read_lines(tmp_path / "unbroken/metrics.jsonl")[-1]
    # The second update's weights and biases are not the sampler's, so it would choose some other experts.
    assert 0 < last["train/router_mismatch"] < 0.5 and last["train/token_mult_prob_error"] < 1.001
    assert last["train/load_balancing_loss"] > 1


def test_an_asynchronous_run_with_dynamic_sampling_is_interrupted_verified_and_forked(
    toy, mixture, tmp_path, monkeypatch
):
    settings = mixture, "model.router_replay=true", "rollout.max_age=1", "train.steps=2", "data.validation=null"
    settings += "algorithm.dynamic_sampling.max_rounds=30", "checkpoint={every: 1, keep: 9}", "logging.register=false"
    finish = Journal.finish

    def fail_after_agreement(journal, entry, *rest):
        if entry.startswith("step-000002/generate"):
            raise PawlError("The power is cut.")
        finish(journal, entry, *rest)

    with monkeypatch.context() as patch, pytest.raises(PawlError, match="power"):
        patch.setattr(Journal, "finish", fail_after_agreement)
        pipelines.train(toy, *settings, run_dir=tmp_path / "run")
    pipelines.train(toy, *settings, run_dir=tmp_path / "run")
    assert pipelines.verify(tmp_path / "run").items() >= {"faults": [], "replayed_step": 2}.items()

    # The fork reuses the second step's samples, but must plan its updates again.
    pipelines.fork(tmp_path / "run", "model.load_balancing_coef=0.01", at_step=1, run_dir=tmp_path / "fork")
    parent, fork = (read_lines(tmp_path / name / "metrics.jsonl")[-1] for name in ("run", "fork"))
    assert parent["train/sampling_rounds"] > 1 and parent["train/router_mismatch"] > 0
    assert fork["train/router_mismatch"] == pytest.approx(parent["train/router_mismatch"], abs=0.01)
    assert fork["train/reward"] == parent["train/reward"] and fork["train/load_balancing_loss"] > 1
