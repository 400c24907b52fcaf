import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from pawl.components.algorithms import ALGORITHMS
from pawl.components.config.section import as_mapping, flatten
from pawl.components.errors import InputError
from pawl.components.recipe import reference, suggestions
from pawl.components.recipe.keys import walk
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.presets import preset_of, without_preset
from pawl.components.rewards.settings import MathSettings

MINIMAL = {"model": {"name": "some/model"}, "data": {"train": "rows.jsonl"}}


def test_two_keys_make_a_whole_recipe_that_survives_being_stored():
    recipe = load_recipe(MINIMAL)
    assert (recipe.train.steps, recipe.environment.type, recipe.model.trust_remote_code) == (100, "math", False)
    assert load_recipe(yaml.safe_load(yaml.safe_dump(as_mapping(recipe)))) == recipe


def test_overrides_are_read_by_the_type_of_their_key():
    recipe = load_recipe(
        MINIMAL | {"train": {"steps": 5}},
        [
            *("train.optimizer.lr=1e-5", "train.epochs=2", "train.max_grad_norm=null", "data.train.split=test"),
            *("data.prompt_template={prompt}", "data.system_prompt=Answer: yes # or no", "rollout.stop_strings=[a, b]"),
            "model.chat_template_kwargs.enable_thinking=false",
        ],
    )
    train, data = recipe.train, recipe.data
    assert (train.optimizer.lr, train.epochs, train.steps, train.max_grad_norm) == (1e-5, 2, None, None)
    assert (data.train.name, data.train.split) == ("rows.jsonl", "test")
    assert (data.prompt_template, data.system_prompt) == ("{prompt}", "Answer: yes # or no")
    assert recipe.rollout.stop_strings == ("a", "b")
    assert recipe.model.chat_template_kwargs == {"enable_thinking": False}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.step=3", "unknown key train.step: did you mean train.steps"),
        ("train.lr=3", "did you mean .*train.optimizer.lr"),
        ("trian.steps=3", "did you mean train"),
        ("train.steps=0", "train.steps: should be greater"),
        ("train.steps=2.5", "train.steps: should be a valid integer"),
        ("train.steps=true", "train.steps is not a true or false"),
        ("train.steps", "write key=value"),
        ("train=3", "train must be a mapping"),
        ("train.optimizer.lr=.nan", "train.optimizer.lr: should be a finite"),
        ("train.optimizer.betas=[0.9,1]", "betas"),
        ("train.batch_size=100", "must divide the 512"),
        ("rollout.temperature=0", "rollout.temperature"),
        ("rollout.samples_per_prompt=1", "rollout.samples_per_prompt"),
        ("model.name=null", "model.name"),
        ("data.train=null", "data.train.name is required"),
        ("algorithm.type=sarsa", "algorithm.type must be grpo or gspo"),
        ("environment.type=chess", "environment.type must be math or python"),
        ("algorithm.kl.estimator=k1", "no effect"),
        ("algorithm.loss.ratio=sequence", "needs average sequence"),
        ("algorithm.loss.correction.type=icepop algorithm.loss.correction.high=2", "needs low and high"),
        ("environment.type=python", "environment.function is required"),
        ("environment.time_limit=3", "another environment.type"),
        ("environment.type=python environment.function=a.py", "my_rewards.py:score"),
        ("validation.samples_per_prompt=4", "greedy"),
        ("resources.gpus_per_node=-1", "gpus_per_node"),
        ("algorithm.beta=0.1", "the KL penalty is algorithm.kl_coef"),
        ("environment.url=x", "belongs to another environment.type"),
        ("train.optimizer.learning_rate=1", "did you mean train.optimizer.lr"),
        ("rollout.num_generations=4", "did you mean rollout.samples_per_prompt"),
        ("model.lora.r=4", "did you mean model.lora.rank"),
        ("model.dropout=0.1", "only adapters have dropout"),
        ("algorithm.type=sft rollout.temperature=0.5", "rollout.temperature has no effect with algorithm.type sft"),
        ("algorithm.type=dpo train.passes=2", "train.passes has no effect"),
        ("algorithm.type=dpo mode=collect", "mode has no effect"),
        ("algorithm.type=dpo train.batch_size=null", "needs train.batch_size"),
        ("algorithm.type=dapo train.epochs=1", "needs train.steps"),
        ("algorithm.type=gdpo algorithm.shaping.overlong_buffer=9", "return it as one of them"),
        ("algorithm.type=ppo algorithm.critic.kind=head algorithm.critic.workers=2", "with kind head"),
        ("algorithm.type=ppo algorithm.critic.warmup_steps=3 train.steps=3", "leaves the policy none"),
        ("algorithm.type=ppo algorithm.critic.kind=head algorithm.critic.optimizer.name=muon", "hidden layers"),
        ("algorithm.type=dapo mode=collect rollout.samples_per_prompt=1", "compare the samples"),
        ("algorithm.advantage.weights.a=2", "without per_component"),
        ("algorithm.advantage.clip=[1,-1]", "low below high"),
        ("algorithm.advantage.function=a.py", "my_maths.py:advantage"),
        ("algorithm.shaping.overlong_buffer=600", "not within rollout.max_new_tokens"),
        ("train.optimizer.name=sgd", "import path"),
        ("train.optimizer.name=torch.optim.SGD train.optimizer.weight_decay=0.1", "put it in options"),
        ("train.schedule.final_factor=0.1", "without a decay"),
        ("train.schedule.phases={}", "phases must be a list"),
        ("rollout.engine.type=tgi", "rollout.engine.type must be builtin or vllm"),
        ("train.schedule.phases=[{},{}]", "needs an until"),
        ("train.schedule.phases=[{}] train.schedule.warmup=3", "beside phases"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(MINIMAL, overrides.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is a mapping"),
        ("model: {name: a}\ndata: [", "line 2"),
        ("model: {name: a}\ntrain: {steps: 1}\ntrain: {epochs: 1}", "line 3.*train is given twice"),
        ("model: !!python/object/apply:os.getpid []", "not valid YAML"),
        ("model: {name: a}", "data is required"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=f"mine.yaml.*{message}"):
        load_recipe(tmp_path / "mine.yaml")


def test_paths_are_found_beside_the_recipe_and_overrides_in_the_current_folder(tmp_path, monkeypatch):
    (tmp_path / "sub").mkdir()
    for name in ("sub/rows.jsonl", "sub/r.py", "rows.jsonl"):
        (tmp_path / name).touch()
    environment = {"type": "python", "function": "r.py:score"}
    (tmp_path / "sub/a.yaml").write_text(yaml.safe_dump(MINIMAL | {"environment": environment}))
    monkeypatch.chdir(tmp_path)
    recipe = load_recipe(Path("sub/a.yaml"), ["data.validation=rows.jsonl"])
    assert recipe.data.train.name == str(tmp_path / "sub/rows.jsonl")
    assert recipe.data.validation.name == str(tmp_path / "rows.jsonl")
    assert recipe.environment.function == f"{tmp_path}/sub/r.py:score"


@pytest.mark.parametrize("name", ALGORITHMS)
def test_an_algorithm_brings_defaults_that_a_stated_key_overrides(name):
    teachers = ["algorithm.teachers=some/teacher"] if ALGORITHMS[name].spec.needs_teachers else []
    recipe = load_recipe(MINIMAL, [f"algorithm.type={name}", "train.optimizer.lr=0.5", *teachers])
    assert flatten(as_mapping(recipe)).items() >= (preset_of(name) | {"train.optimizer.lr": 0.5}).items()
    assert load_recipe(yaml.safe_load(yaml.safe_dump(as_mapping(recipe)))) == recipe


def test_another_type_replaces_the_defaults_of_a_stored_recipe_and_keeps_what_was_stated():
    stated = ["algorithm.kl_coef=0.1", "algorithm.loss.clip_low=0.3"]
    old = load_recipe(MINIMAL, ["algorithm.type=dapo", *stated])
    new = load_recipe(without_preset(as_mapping(old), old), ["algorithm.type=gspo"])
    assert new == load_recipe(MINIMAL, ["algorithm.type=gspo", *stated])


def test_the_reference_page_is_current():
    assert (Path(__file__).parents[3] / "docs/recipes.md").read_text() == reference.render()


@pytest.mark.gpu_path
def test_compute_code_runs_with_only_torch_and_transformers():
    absent = "import sys; sys.modules.update(dict.fromkeys('pydantic prefect ray mlflow math_verify pytest'.split()))"
    run = (
        "from tests import golden; from benchmarks import components_step as b; golden.main(golden.OWN_FILE); b.main()"
    )
    command = [sys.executable, "-c", f"{absent}; {run}", "--shape", "tiny", "--steps", "1", "--new-tokens", "4"]
    output = subprocess.check_output(command, cwd=Path(__file__).parents[3], text=True)
    assert " passed, 0 failed" in output
    assert "128 generated tokens" in output


def test_every_name_of_another_tool_leads_to_a_key():
    assert suggestions._OTHER_TOOLS.keys() <= dict(walk()).keys()


def test_another_type_of_environment_drops_the_keys_of_the_one_before(toy):
    stored = as_mapping(load_recipe(toy, ["environment.workers=3"]))
    judge = ["environment.type=judge", "environment.url=http://127.0.0.1:1", "environment.model_name=m"]
    assert load_recipe(stored, ["environment.type=math"]).environment == MathSettings(workers=3)
    assert load_recipe(stored, judge).environment.timeout == 600
    with pytest.raises(InputError, match=r"unknown key environment\.function"):
        load_recipe(stored, ["environment.function=a.py:b", "environment.type=math"])


@pytest.mark.parametrize(
    ("key", "others"),
    [
        ("model.chat_template_kwargs", []),
        ("model.vision.processor", []),
        ("train.optimizer.options", ["train.optimizer.name=muon"]),
        ("rollout.engine.options", ["rollout.engine.type=vllm"]),
        ("algorithm.teachers.chat_template_kwargs", ["algorithm={type: opd, teachers: a}"]),
        ("environment.options", ["environment={type: agent, function: 'agent.py:run'}"]),
        ("environment.options", ["environment={type: python, function: 'reward.py:grade'}"]),
    ],
)
def test_a_free_form_mapping_holds_only_json(key, others):
    with pytest.raises(InputError, match=f"{key} may hold only JSON values"):
        load_recipe({"model": {"name": "m"}, "data": {"train": "a.jsonl"}}, [*others, f"{key}.day=2025-01-01"])
