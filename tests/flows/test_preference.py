"""KTO, ORPO and SimPO in real runs: on two ranks they log TRL's values, and a kill changes nothing."""

import psutil
import pytest

from pawl import pipelines
from tests.runs import assert_same_run, descendants, untimed_metrics
from tests.trl_cases import expected_metrics, recipe_of, save_model

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
TWO_RANKS = "train.backend.workers=2", "train.microbatch_tokens=16", "validation.every=1", "checkpoint.every=2"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"))


def section(line, prefix, names):
    return {name: line[f"{prefix}/{name}"] for name in names}


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("kto-weighted", marks=pytest.mark.workflow),
        pytest.param("orpo", marks=pytest.mark.slow),
        pytest.param("simpo-options", marks=pytest.mark.slow),
    ],
)
def test_training_validation_and_evaluation_agree_with_trl(case, model, tmp_path):
    pipelines.train(recipe_of(case, model, tmp_path), *TWO_RANKS, run_dir=tmp_path / "run")
    lines = untimed_metrics(tmp_path / "run")
    for before, line, expected in zip(lines[:-1], lines[1:], expected_metrics(case), strict=True):
        assert section(line, "train", expected) == pytest.approx(expected, rel=1e-4, abs=2e-5)
        del expected["grad_norm"]  # The held-out rows are the training rows, so the next step sees the same values.
        assert section(before, "validation", expected) == pytest.approx(expected, rel=1e-4, abs=2e-5)
    last = section(lines[-1], "validation", expected)
    assert section(pipelines.evaluate(tmp_path / "run"), "validation", last) == pytest.approx(last, rel=1e-4, abs=2e-5)


@pytest.mark.slow
def test_kto_replays_its_reference_point_after_a_kill(model, tmp_path):
    recipe, notes = recipe_of("kto-weighted", model, tmp_path), []
    settings = "train.steps=5", "train.batch_size=4", "checkpoint.every=2", "data.shuffle=true", "model.lora.rank=2"

    def listener(event):
        notes.append(str(event))
        if getattr(event, "step", None) == 3 and hasattr(event, "metrics"):
            descendants(psutil.Process(), "ray::PawlTrainer")[-1].kill()

    pipelines.train(recipe, *settings, run_dir=tmp_path / "unbroken")
    pipelines.train(recipe, *settings, run_dir=tmp_path / "killed", listener=listener)
    assert_same_run(tmp_path / "killed", tmp_path / "unbroken")
    assert "Replayed step 3." in notes
    assert untimed_metrics(tmp_path / "killed")[3]["train/kl"] > 0


@pytest.mark.megatron
@pytest.mark.parametrize("case", ["kto-weighted", "orpo", "simpo-options"])
def test_two_megatron_stages_log_what_the_torch_back_end_does(case, model, tmp_path):
    recipe, adam = recipe_of(case, model, tmp_path), "train.optimizer={lr: 1.0e-3, eps: 1.0e-4}"
    stages = "train.backend={type: megatron, workers: 2, pipeline_parallel: 2}"
    pipelines.train(recipe, adam, run_dir=tmp_path / "torch")
    pipelines.train(recipe, adam, stages, run_dir=tmp_path / "megatron")
    names = {name for name in expected_metrics(case)[0] if name != "grad_norm"}
    ours, theirs = (untimed_metrics(tmp_path / name)[-1] for name in ("megatron", "torch"))
    for prefix in ("train", "validation"):
        assert section(ours, prefix, names) == pytest.approx(section(theirs, prefix, names), rel=1e-3, abs=1e-4)
