import pytest

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.algorithms import ALGORITHMS
from pawl.pipelines.launch.recipe_source import shipped_recipes
from tests.runs import pawl, untimed_metrics


@pytest.mark.parametrize("name", shipped_recipes())
def test_it_loads_and_the_help_names_it(name, capsys):
    assert pipelines.check(name, recipe_only=True)["recipe"]["model"]["name"].startswith(
        ("HuggingFaceTB/", "Qwen/", "distilbert/", "google/", "nvidia/", "zai-org/")
    )
    assert main(["train", "--help"]) == 0
    assert name in capsys.readouterr().out.replace(",", " ").replace(". ", " ").split()


def test_every_algorithm_has_one():
    types = {pipelines.check(name, recipe_only=True)["recipe"]["algorithm"]["type"] for name in shipped_recipes()}
    assert types == set(ALGORITHMS)


@pytest.mark.parametrize("name", ["gdpo", "sft-lora", "dpo", "reward-model"])
def test_its_rows_and_reward_suit_it(name, toy):
    assert pipelines.check(name, f"model.name={toy['model']['name']}")["data"]["train_rows"] == 2048


@pytest.mark.pretrained
def test_the_quickstart_raises_held_out_accuracy(tmp_path):
    result = pawl("train", "quickstart", "--run-dir", tmp_path)
    assert result.returncode == 0, result.stderr
    first, *steps = untimed_metrics(tmp_path)
    assert steps[-1]["validation/accuracy"] - first["validation/accuracy"] >= 0.4
    assert all(step["train/token_mult_prob_error"] < 1.06 for step in steps)  # It may be in bfloat16.
