"""A real run of a multimodal, hybrid mixture of experts, with router replay on each external engine."""

import pytest

from pawl import pipelines
from tests.engine_families import save_family
from tests.external_engines import engine_python
from tests.runs import untimed_metrics
from tests.tiny import digit_recipe

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")


@pytest.mark.parametrize("engine", [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("vllm", "sglang")])
def test_the_trainer_agrees_with_the_engine_under_the_engines_experts(tmp_path, engine):
    save_family(model := tmp_path / "model", "qwen3_5_moe_release")
    rows = [{"prompt": f"{letter} 1", "digit": "1"} for letter in "abcdefghijklm"]
    recipe = digit_recipe(tmp_path, model, rows, samples_per_prompt=4)
    settings = "train.steps=2", "logging.register=false", "model.router_replay=true", "model.max_length=96"
    engine_settings = f"rollout.engine={{type: {engine}, python: {engine_python(engine)}}}"
    pipelines.train(recipe, *settings, engine_settings, run_dir=tmp_path / "run")
    errors = [step["train/token_mult_prob_error"] for step in untimed_metrics(tmp_path / "run")[1:]]
    assert errors == pytest.approx([1, 1], abs=1e-3)
