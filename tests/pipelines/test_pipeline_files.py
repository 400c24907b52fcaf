"""Loading and checking pipelines, which starts no server."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.core.pins import NO_PINS, pinned
from pawl.components.errors import InputError
from pawl.components.metrics.model_comparison import Results, judge_results
from pawl.components.models.files import find_files, model_digest
from pawl.components.recipe.load import load_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.launch.pipeline_source import shipped_pipelines
from pawl.pipelines.launch.recipe_source import shipped_recipes
from pawl.pipelines.staged.directory import PipelineDirectory
from pawl.pipelines.staged.loading import load_pipeline
from tests.stages import toy_pipeline, write_pipeline
from tests.stored_runs import FORMAT_1

ROOT = Path(__file__).parents[2]


@pytest.fixture
def staged(toy, tmp_path):
    return toy_pipeline(toy, tmp_path)


def test_a_stage_starts_from_the_last_language_model_and_finds_its_files_beside_the_pipeline(staged, tmp_path, toy):
    stages = load_pipeline(write_pipeline(tmp_path, staged)).stages
    starts = [toy["model"]["name"], "stage:sft", "stage:dpo", "stage:dpo", "stage:dpo"]
    assert [stage.recipe.model.name for stage in stages.values()] == starts
    assert stages["compare"].scored == {"model": "stage:grpo", "against": "stage:sft"}
    assert stages["compare"].recipe.environment.function == f"{tmp_path}/reward.py:score"
    assert stages["sft"].recipe.data.train.name == str(tmp_path / "sft-train.jsonl")


def test_later_layers_win_and_a_shared_key_applies_only_where_it_can():
    given = {
        "shared": {"model": {"name": "a/b", "revision": "v1"}, "train.steps": 5, "algorithm": {"beta": 0.3}},
        "stages": {
            "one": {"recipe": "sft", "train": {"epochs": 2}, "data": {"train": {"name": "mine.jsonl"}}},
            "two": {"recipe": "dpo", "seed": 4},
            "three": {"recipe": "quickstart", "model": {"name": "base"}},
        },
    }
    overrides = ["seed=1", "rollout.max_new_tokens=7", "three.seed=2", {"two": {"train": {"batch_size": 3}}}]
    one, two, three = (stage.recipe for stage in load_pipeline(given, overrides).stages.values())
    assert [(x.train.steps, x.train.epochs, x.seed) for x in (one, two, three)] == [
        (None, 2, 1),
        (5, None, 1),
        (5, None, 2),
    ]
    assert (one.data.train.subset, one.data.validation.subset, one.train.batch_size) == (None, "solutions", 16)
    assert (two.algorithm.beta, two.train.batch_size, three.rollout.max_new_tokens) == (0.3, 3, 7)
    models = [(x.model.name, x.model.revision) for x in (one, two, three)]
    assert models == [("a/b", "v1"), ("stage:one", None), ("a/b", "v1")]


def test_a_stage_that_builds_on_another_s_recipe_gets_the_shared_keys_which_that_one_skipped(staged, tmp_path):
    staged["shared"]["algorithm"] = {"beta": 0.3}
    staged["stages"]["dpo"]["recipe"] = "stage:sft"
    staged["stages"]["grpo"] |= {"recipe": "stage:sft", "algorithm": {"type": "grpo"}}
    stages = load_pipeline(write_pipeline(tmp_path, staged), ["rollout.max_new_tokens=7"]).stages
    assert (stages["dpo"].recipe.algorithm.beta, stages["grpo"].recipe.rollout.max_new_tokens) == (0.3, 7)


@pytest.mark.parametrize(
    "environment",
    [
        {"type": "python", "function": "a.b:c"},
        {"rewards": ["math", "a.b:c"], "timeout": 3},
        {"type": "reward_model", "model": "a/b"},
        {"type": "code"},
    ],
)
def test_a_shared_environment_passes_over_an_offline_stage(environment):
    shared = {"model": {"name": "a/b"}, "data": {"train": "a/b"}, "environment": environment}
    stages = load_pipeline({"shared": shared, "stages": {"sft": {"algorithm": {"type": "sft"}}, "grpo": {}}}).stages
    assert stages["grpo"].recipe.environment == load_recipe(shared).environment


def test_a_dict_may_share_a_list_of_callables_and_hold_rows(staged, toy):
    rows = [{"prompt": f"a {n}", "completion": "11"} for n in range(8)]
    rewards = [{"name": "long", "function": lambda completion: float(len(completion)), "weight": 0.5}]
    staged["shared"] |= {"data": {"train": rows, "validation": rows}, "environment": {"rewards": rewards}}
    staged["stages"] = {"sft": {"algorithm": {"type": "sft"}}, "grpo": {}, "score": {"evaluate": {"against": "base"}}}
    stages = pipelines.check(staged)["stages"]
    assert stages["sft"]["data"]["train_rows"] == stages["score"]["rows"] == 8
    trial = stages["grpo"]["rewards"][0]
    assert trial["reward"] == len(trial["completion"]) / 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dpo.model.name=stage:grpo", "stage dpo: model.name: there is no earlier stage grpo"),
        ("grpo.model.name=sft", "write stage:sft"),
        ("grpo.model.name=stage:rm", "rm trains a reward model"),
        ("grpo.environment={type: reward_model, model: 'stage:sft'}", "not a reward model"),
        ("sft.rollout.max_new_tokens=9", "stage sft: rollout.max_new_tokens has no effect"),
        ("train.stepz=9", "no stage can use .* unknown key train.stepz"),
        ("gpro.seed=1", "gpro is no recipe section, nor a stage"),
        ("compare.evaluate.k=4", "unknown key evaluate.k"),
        ("compare.data.validation=null", "stage compare: data.validation is required"),
        ("sft.recipe=absent.yaml", "absent.yaml is no file"),
        ("checkpoint.mirror=s3://bucket/one", "needs {name}"),
    ],
)
def test_a_mistake_is_refused_with_its_stage(staged, tmp_path, override, message):
    with pytest.raises(InputError, match=message):
        load_pipeline(write_pipeline(tmp_path, staged), [override])


@pytest.mark.parametrize(
    "given",
    [
        {},
        {"stages": []},
        {"stages": {"a": 1}},
        {"stages": {"../a": {}}},
        {"stages": {"train": {}}},
        {"stages": {1: {}}},
    ],
)
def test_a_malformed_outline_is_refused(given):
    with pytest.raises(InputError):
        load_pipeline(given)


def test_a_recipe_means_the_same_when_it_is_written_in_a_stage():
    recipes = [yaml.safe_load(shipped_recipes()[name].read_text()) for name in ("sft", "calculator", "xtoken", "ppo")]
    recipes[0]["train"] |= {"steps": 3, "epochs": 2}
    for recipe in recipes:
        assert load_pipeline({"stages": {"only": recipe}}).stages["only"].recipe == load_recipe(recipe)


def test_each_command_says_which_takes_the_file(staged, tmp_path, capsys):
    assert main(["train", file := write_pipeline(tmp_path, staged)]) == 2
    assert f"pawl pipeline {file}" in capsys.readouterr().err
    assert main(["pipeline", str(shipped_recipes()["sft"])]) == 2
    assert "pawl train" in capsys.readouterr().err
    assert main(["serve", str(tmp_path)]) == 2
    assert "pawl chat" in capsys.readouterr().err


def test_a_folder_of_the_user_s_is_not_replaced_by_a_link(staged, tmp_path):
    (tmp_path / "runs/dpo").mkdir(parents=True)
    with pytest.raises(InputError, match="runs/dpo exists"):
        pipelines.pipeline(write_pipeline(tmp_path, staged), run_dir=tmp_path / "runs")


def test_a_link_that_the_user_made_to_a_version_stays(tmp_path):
    directory = PipelineDirectory(tmp_path)
    directory.link("sft", directory.version("sft", "1f0c"))
    (tmp_path / "best").symlink_to("versions/sft-1f0c")
    directory.unlink_all_but(())
    assert [path.name for path in tmp_path.iterdir()] == ["best"]


def test_the_check_gives_later_stages_the_template_and_the_head_that_earlier_ones_will_export(staged, tmp_path, capsys):
    template = "{% for m in messages %}{{ m.content }}{{ '99' if m.role == 'user' else eos_token }}{% endfor %}"
    staged["stages"]["sft"]["model"] = {"chat_template": template}
    staged["stages"]["grpo"]["environment"] = {"type": "reward_model", "model": "stage:rm"}
    file = write_pipeline(tmp_path, staged, "sft", "rm", "grpo", "compare")
    assert main(["check", file]) == 0
    printed = capsys.readouterr().out.partition("Stage grpo runs grpo from stage:sft.")[2]
    assert re.search(r"[a-z] [17]99\n", printed), printed
    assert "evaluates stage:grpo against stage:sft on 16 rows" in printed
    assert pipelines.check(file, layout_only=True)["stages"]["grpo"]["layout"]
    (tmp_path / "prompts-train.jsonl").write_text(json.dumps({"other": 1}))
    with pytest.raises(InputError, match=r"stage grpo: .*prompts-train.jsonl"):
        pipelines.check(file)


def test_the_shipped_pipelines_the_template_and_the_manual_s_examples_load(tmp_path):
    shutil.copytree(ROOT / "pipelines/projects/pipeline", tmp_path, dirs_exist_ok=True)
    examples = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/pipelines.md").read_text(), re.DOTALL)
    for source in (*shipped_pipelines(), tmp_path / "pipeline.yaml", *map(yaml.safe_load, examples)):
        assert len(pipelines.check(source, recipe_only=True)["stages"]) > 1
    assert shipped_pipelines().keys().isdisjoint(shipped_recipes())


def test_a_run_is_a_model_once_it_has_finished_and_a_pin_keeps_those_weights(tmp_path):
    source = shutil.copytree(FORMAT_1 / "ppo", tmp_path / "source")
    with pinned(NO_PINS):
        first = find_files(str(source), None, "model.name", True).folder
        RunDirectory(source).update_state(finished=None)
        shutil.rmtree(source / "model")
        assert find_files(str(source), None, "model.name", True).folder == first
    assert model_digest(first) == model_digest(FORMAT_1 / "ppo/model")
    with pytest.raises(InputError, match=r"model.name: .* has not finished.*checkpoints/step-"):
        find_files(str(source), None, "model.name", True)


def test_a_loss_wins_only_if_it_is_lower_beyond_the_noise_on_the_same_rows():
    def judged(ours, theirs):
        results = (Results({}, [], {"loss": {("v", n): x for n, x in enumerate(some)}}) for some in (ours, theirs))
        return judge_results(*results)

    won = judged([1.0] * 8, [2.0] * 8 + [0.0])
    assert (won.outcome, won.rows, won.lead, won.p_value) == ("better", 8, 1.0, 2 / 2**8)
    for ours in ([3.0] * 8, [1.0] * 3, [0.0] + [2.1] * 7, [1.0] * 7 + [float("nan")]):
        assert judged(ours, [2.0] * 8).outcome == "not better"
