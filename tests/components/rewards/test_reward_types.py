"""The contract that every reward type keeps, which is also run on a toy type that is registered only here."""

import json
import os
import subprocess
import sys
from dataclasses import MISSING, fields
from pathlib import Path

import pytest

from pawl.components.config.grading import GraderSettings
from pawl.components.config.section import as_mapping
from pawl.components.core.files import digest_of
from pawl.components.errors import InputError
from pawl.components.recipe.load import typed_recipe
from pawl.components.records import Grade
from pawl.components.rewards import REWARDS
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.grader import Grader
from pawl.components.rewards.identity import reward_key
from pawl.components.runs.inputs import open_inputs
from pawl.pipelines.commands.score import score
from tests.components.rewards.keyword_reward import KeywordSettings
from tests.tiny import write_rows

# For each type that needs no server, model or sandbox: its keys, a row's columns, and a right and a wrong completion.
EXAMPLES = {
    "math": ({}, {"answer": "4"}, "So 4.", "So 5."),
    "toy_keyword": ({"column": "word"}, {"word": "four"}, "It is four.", "<think>four?</think>It is five."),
}


@pytest.fixture(autouse=True)
def toy_type(monkeypatch):
    monkeypatch.setitem(REWARDS, "toy_keyword", KeywordSettings)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[3]), prepend=os.pathsep)  # For the reward's process.


@pytest.mark.parametrize("name", [*REWARDS, "toy_keyword"])
def test_a_type_is_registered_under_its_name_and_describes_its_keys(name):
    settings = REWARDS[name]
    assert settings.type == name and settings.build is not GraderSettings.build
    for field in fields(settings):
        assert field.metadata["description"].endswith(".")
        assert field.default is MISSING or json.dumps(field.default)


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_type_is_loaded_checks_rows_and_grades_in_its_process(name, recipe_with, tmp_path):
    keys, columns, right, wrong = EXAMPLES[name]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "2 + 2?"} | columns])
    overrides = f"data.train={rows}", "data.validation=null", f"environment={json.dumps({'type': name} | keys)}"
    recipe = recipe_with(*overrides)
    assert isinstance(recipe.environment, REWARDS[name])
    with Grader(recipe) as grader:
        grader.require_code(open_inputs(recipe).reward_code)

    completions = write_rows(tmp_path / "completions.jsonl", [columns | {"completion": x} for x in (right, wrong)])
    assert [row["reward"] for row in score(as_mapping(recipe), completions)] == [1, 0]

    write_rows(rows, [{"prompt": "2 + 2?"} | columns, {"prompt": "2 + 3?"}])
    with pytest.raises(InputError, match=r"rows\.jsonl, line 2: "):
        open_inputs(recipe)
    with pytest.raises(InputError, match=r"unknown key environment\.colour"):
        recipe_with(*overrides, "environment.colour=red")


def key_of(environment):
    raw = {"model": {"name": "m"}, "data": {"train": "word-problems"}, "environment": dict(environment)}
    return reward_key(typed_recipe(raw, "recipe"), None)


def test_a_new_types_keys_are_in_its_identity_unless_they_are_free():
    first, changed, free = (key_of({"type": "toy_keyword"} | keys) for keys in ({}, {"column": "x"}, {"workers": 2}))
    assert changed != first == free


@pytest.mark.parametrize(
    ("environment", "key"),
    [
        ({"type": "math"}, "ba29e08ff943"),
        ({"type": "none"}, "a852d0dd0f43"),
        ({"type": "python", "function": "a.b:c"}, "ed8e19a3a813"),
        (
            {"type": "python", "function": "a.b:c", "options": {"x": 1}, "weights": [2], "on_error": "zero"},
            "f1e9ebeb819a",
        ),
        ({"type": "reward_model", "model": "a/b"}, "0bcb4418add1"),
        ({"type": "code"}, "50537afe358d"),
        ({"type": "judge", "url": "http://localhost:1/v1", "model_name": "m"}, "a6ccd1926d89"),
        ({"type": "reasoning_gym"}, "628eb3a34472"),
        ({"type": "math", "tools": ["a.b:c"]}, "ba29e08ff943"),
        ({"type": "episode", "episode": "a.b:C", "options": {"x": 1}}, "18e73c5d6dc0"),
        ({"type": "agent", "function": "a.b:c"}, "d5da4258bd59"),
        ({"type": "nemo_gym", "agents": {"a": "http://localhost:1"}}, "e8b7977a9430"),
    ],
)
def test_the_identities_that_stored_runs_recorded_do_not_change(environment, key):
    assert key_of(environment).startswith(key)


def test_the_registry_is_light_to_import():
    heavy = ("torch", "transformers", "sympy", "httpx", "pydantic", "asyncio")
    code = f"import sys, pawl.components.rewards; sys.exit(' '.join(sys.modules.keys() & {heavy}) or 0)"
    subprocess.run([sys.executable, "-c", code], check=True)


STAND_IN_FOR_REASONING_GYM = """
from dataclasses import dataclass

@dataclass
class Config:
    factor: int = 2

class Multiples:
    def __init__(self, seed, size=1, factor=2):
        self.seed, self.factor = seed, factor

    def __getitem__(self, index):
        number = self.seed + index
        metadata = {"source_dataset": "multiples"}
        return {"question": f"{self.factor} * {number}?", "answer": str(self.factor * number), "metadata": metadata}

    def score_answer(self, answer, row):
        return 1.0 if answer == row["answer"] else 1 / self.factor

DATASETS = {"multiples": (Multiples, Config)}

def create_dataset(task, **options):
    return Multiples(**options)
"""


@pytest.mark.usefixtures("bubblewrap")
def test_reasoning_gym_makes_rows_and_grades_in_its_process_with_a_stand_in_package(recipe_with, tmp_path, monkeypatch):
    packages = tmp_path / "site-packages"  # The sandbox sees only folders of this name.
    files = {
        "reasoning_gym/__init__.py": "",
        "reasoning_gym/factory.py": STAND_IN_FOR_REASONING_GYM,
        "reasoning_gym-0.1.25.dist-info/METADATA": "Name: reasoning-gym\nVersion: 0.1.25\n",
    }
    for name, text in files.items():
        (packages / name).parent.mkdir(parents=True, exist_ok=True)
        (packages / name).write_text(text)
    monkeypatch.syspath_prepend(packages)
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)

    source = json.dumps({"name": "reasoning-gym", "subset": "multiples", "options": {"size": 3, "factor": 4}})
    recipe = recipe_with(f"data.train={source}", f"data.validation={source}", "environment={type: reasoning_gym}")
    inputs = open_inputs(recipe)
    assert inputs.reward_code == digest_of("0.1.25")
    assert inputs.train.origins()[0]["built_in"] == "reasoning-gym multiples"
    assert inputs.validation.draw([0])[0].text == f"4 * {2**30}?"
    (prompt,) = inputs.train.draw([2])
    with Grader(recipe) as grader:
        grader.require_code(inputs.reward_code)
        grades = grader.grade([Attempt(prompt.text, x, prompt.row) for x in ("So <answer>8</answer>", "9")])
    assert grades == [Grade(1.0), Grade(0.25)]
