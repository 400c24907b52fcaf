"""The real reasoning-gym package, where it is installed."""

import json

import pytest

from pawl import pipelines
from pawl.components.errors import InputError
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.reasoning_tasks import ReasoningGymReward, generate
from pawl.components.rewards.settings import ReasoningGymSettings
from tests.tiny import write_rows

pytestmark = [pytest.mark.reasoning_gym, pytest.mark.usefixtures("bubblewrap")]


@pytest.fixture(autouse=True)
def package():
    return pytest.importorskip("reasoning_gym")


@pytest.mark.parametrize("task", ["chain_sum", "countdown", "mini_sudoku"])
def test_rows_and_rewards_are_the_packages_own(package, task):
    rows, theirs = list(map(json.loads, generate(task, "train", {"size": 3}))), package.create_dataset(task, seed=0)
    environment = ReasoningGymReward(ReasoningGymSettings())
    for index, row in enumerate(rows):
        assert row["question"] == theirs[index]["question"]
        replies = f"So <answer>{row['answer']}</answer>", "1 + 1"
        grades = environment.grade([Attempt("", reply, row) for reply in replies])
        assert [x.reward for x in grades] == [1, theirs.score_answer("1 + 1", theirs[index])]


def test_a_task_is_graded_in_a_list_of_rewards(toy, tmp_path):
    row = json.loads(next(iter(generate("chain_sum", "train", {"size": 1}))))
    rows = write_rows(tmp_path / "rows.jsonl", [row | {"completion": f"<answer>{row['answer']}</answer>"}])
    data = {"train": {"name": "reasoning-gym", "subset": "chain_sum", "options": {"size": 5}}}
    recipe = toy | {"data": data, "environment": {"rewards": [{"type": "reasoning_gym", "weight": 2}]}}
    assert pipelines.check(recipe)["data"]["train_rows"] == 5
    assert [(x["reward"], x["components"]) for x in pipelines.score(recipe, rows)] == [(2, {"reasoning_gym": 1})]


def test_a_recipe_is_checked_with_its_task_and_options(toy):
    def check(**source):
        data = {"train": {"name": "reasoning-gym", "subset": "chain_sum", "options": {"size": 5}} | source}
        return pipelines.check(toy | {"data": data, "environment": {"type": "reasoning_gym"}})

    assert check()["data"]["train_rows"] == 5
    with pytest.raises(InputError, match=r"one of these tasks.*chain_sum"):
        check(subset="chain")
    with pytest.raises(InputError, match="no option terms"):
        check(options={"terms": 2})
