"""The recipe's keys for data, and the limits on a recipe itself."""

import time

import pytest
import yaml

from pawl.components.config.derived import needs_gpu_graders
from pawl.components.config.section import as_mapping
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe

MIXED = {"model": {"name": "some/model"}, "data": {"train": ["a.jsonl", {"name": "b.jsonl"}]}}


def test_a_mixture_finds_its_files_beside_the_recipe_and_survives_being_stored(tmp_path):
    folder = tmp_path / "project [2]"
    (folder / "scorer").mkdir(parents=True)
    for name in ("a.jsonl", "part-1.csv", "r.py"):
        (folder / name).touch()
    (folder / "mix.yaml").write_text("""
        model: {name: some/model}
        data:
          train:
            - a.jsonl
            - {name: part-*.csv, environment: &own {type: python, function: "r.py:score"}}
            - {name: org/set, environment: *own}
          validation: [{name: a.jsonl, environment: {type: reward_model, model: scorer}}]
    """)
    recipe = load_recipe(folder / "mix.yaml", ["data.train.2.environment.timeout=3", "data.train.0.prompt_key=7"])
    first, second, third = recipe.data.train
    assert (first.name, first.prompt_key, third.name) == (str(folder / "a.jsonl"), "7", "org/set")
    assert second.name == f"{tmp_path}/project [[]2]/part-*.csv"
    assert (second.environment.function, second.environment.timeout) == (f"{folder}/r.py:score", 10)
    assert (third.environment.timeout, recipe.data.validation[0].environment.model) == (3, str(folder / "scorer"))
    assert needs_gpu_graders(recipe) and not needs_gpu_graders(load_recipe(MIXED))
    assert load_recipe(yaml.safe_load(yaml.safe_dump(as_mapping(recipe)))) == recipe
    assert load_recipe(MIXED, ["data.train=*.absent"]).data.train.name == "*.absent"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("data.train=[]", "data.train is an empty list"),
        ("data.train=[3]", "data.train.0 must be a mapping"),
        ("data.train.2.weight=1", "its first item is data.train.0"),
        ("data.train.1.wieght=1", "data.train.1.wieght: did you mean data.train.1.weight"),
        ("data.train.1.weight=0", "^recipe: data.train.1.weight: should be greater than 0, got 0$"),
        ("data.train=a data.train.weight=x", "^recipe: data.train.weight: should be a valid number[^\n]*$"),
        ("data.train.1.weight=1", "data.train.0.weight is required"),
        ("data.train=a data.train.weight=2", "no effect on a single dataset"),
        ("data.validation=a data.validation.weight=2", "counts once"),
        ("data.validation=a data.validation_split=0.1", "alternatives"),
        ("data.validation_split=2.5", "whole number"),
        ("data.overlong=truncate", "is for algorithms that sample nothing"),
        ("data.chosen_key=a", "is for algorithms that read pairs"),
        ("algorithm.type=dpo data.answer_key=a", "not for pairs"),
        ("data.train.0.prompt_template=a", "data.train.0.prompt_template must contain"),
        ("data.train=a data.train.system_prompt=a data.system_prompt=b", "data.system_prompt has no effect"),
        ("data.train.0.environment.type=python", "data.train.0.environment.function is required"),
        ("data.train.0.environment.workers=2", "environment.workers serve every dataset"),
        ("algorithm.type=sft data.train.0.environment.type=math", "grades nothing"),
        ("data.train=a data.train.environment.type=math environment.timeout=3", "every dataset has its own"),
        ("environment.type=reward_model", "environment.model is required"),
    ],
)
def test_a_bad_setting_is_named(overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(MIXED, overrides.split())


def _multiplied(first, level):
    return f"a0: &a0 {first}\n" + "".join(f"a{n + 1}: &a{n + 1} {level.replace('@', f'*a{n}')}\n" for n in range(30))


@pytest.mark.parametrize(
    "text",
    [
        _multiplied("[x]", "[@, @, @, @]"),
        _multiplied("{x: 1}", "{<<: [@, @, @, @]}"),
        f"a: &a {'x' * 10_000}\nb: [{'*a, ' * 200}]",
        "a: &a [*a]",
        "a: " + "[" * 10_000,
        "a: [" + "1, " * 300_000 + "]",
        "#" * 2_000_000,
    ],
    ids=range(7),
)
def test_a_recipe_past_the_limits_is_refused_quickly(tmp_path, text):
    (tmp_path / "big.yaml").write_text(text)
    began = time.process_time()
    with pytest.raises(InputError, match=r"big\.yaml.*too large"):
        load_recipe(tmp_path / "big.yaml")
    assert time.process_time() - began < 3
