"""Rows, callables and dicts of overrides in a recipe from Python."""

import base64
import datetime
import functools
import io
import random
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pawl.components.config.section import as_mapping
from pawl.components.core import callables
from pawl.components.data import given_rows
from pawl.components.data.building import open_tables
from pawl.components.episodes.base import Step
from pawl.components.episodes.identity import episode_code
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.overrides import override_texts
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.grader import Grader
from pawl.components.runs.python_inputs import keep_python_inputs
from pawl.components.runs.stored_recipes import recipe_text, stored_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.pipelines.launch.recipe_source import resolve_for_job

BASE = {"model": {"name": "some/model"}, "data": {"train": "word-problems"}}
DAY = datetime.datetime(2024, 5, 6, 7, 8)
ROWS = [
    {"name": "Åsa", "prompt": [{"role": "user", "content": "a\nb"}], "n": 1, "tags": [1, 2], "ok": True, "at": DAY},
    {"name": "Bo", "prompt": [{"role": "user", "content": "c", "id": "x"}], "tags": [], "ok": False, "hint": "h"},
]
FULL = [ROWS[0] | {"at": str(DAY), "hint": None}, ROWS[1] | {"n": None, "at": None}]


def recipe_of(train, **data):
    return load_recipe(BASE | {"data": {"train": train, **data}})


def rows_of(recipe, role="train"):
    return [list(table) for table in open_tables(recipe.data, role, None).values()]


def as_dataset(rows=ROWS):
    return datasets.Dataset.from_list([dict.fromkeys(FULL[0]) | row for row in rows])


@pytest.mark.parametrize(
    "container",
    [
        lambda: tuple(dict(reversed(row.items())) for row in ROWS),
        lambda: [ROWS[0] | {"n": np.int64(1), "tags": np.array([1, 2]), "hint": np.nan}, ROWS[1] | {"ok": np.False_}],
        lambda: pd.DataFrame(ROWS, index=[7, 3]),
        lambda: pd.DataFrame(ROWS).convert_dtypes().set_index("name"),
        as_dataset,
        lambda: as_dataset().with_format("torch"),
        lambda: as_dataset().add_column("hidden", [1, 2]).with_format("numpy", list(FULL[0])),
        lambda: as_dataset(ROWS[::-1]).select([1, 0]),
        lambda: datasets.DatasetDict(test=as_dataset(ROWS[:1]), train=as_dataset()),
        lambda: {"name": datasets.DatasetDict(all=as_dataset(ROWS * 2)), "split": "all[:2]"},
        lambda: as_dataset().data.table,
        lambda: {name: [row.get(name) for row in ROWS] for name in FULL[0]},
        lambda: {"name": ROWS},
    ],
)
def test_the_same_rows_give_the_same_recipe_whatever_holds_them(container):
    recipe = recipe_of(container())
    assert rows_of(recipe) == [FULL]
    assert recipe == recipe_of(ROWS)


def test_rows_may_be_held_out_mixed_sliced_and_transformed():
    def doubled(rows, times):
        return ({"prompt": row["name"] * times} for row in rows)

    mixture = [
        {"name": pd.DataFrame(ROWS), "weight": 2, "split": "train[1:]"},
        {"name": ROWS, "weight": 1, "transform": doubled, "options": {"times": 2}},
    ]
    recipe = recipe_of(mixture, validation=datasets.DatasetDict(train=as_dataset(), test=as_dataset(ROWS[:1])))
    assert rows_of(recipe) == [FULL[1:], [{"prompt": "ÅsaÅsa"}, {"prompt": "BoBo"}]]
    assert rows_of(recipe, "validation") == [FULL[:1]]
    assert list(map(len, rows_of(recipe_of([ROWS, as_dataset(), "word-problems"])))) == [2, 2, 2048]
    shouted = as_dataset().with_transform(lambda batch: {"prompt": [x.upper() for x in batch["name"]]})
    assert rows_of(recipe_of(shouted)) == [[{"prompt": "ÅSA"}, {"prompt": "BO"}]]


def test_a_transform_with_state_gives_the_same_rows_each_time():
    luck = random.Random(0)
    recipe = recipe_of({"name": ROWS, "transform": lambda rows: ({"n": luck.random()} for _ in rows)})
    assert rows_of(recipe) == rows_of(recipe) == [[{"n": luck.random()}, {"n": luck.random()}]]


def test_images_are_stored_with_their_rows(tmp_path):
    (picture := Image.new("RGB", (4, 3), "red")).save(tmp_path / "red.png")
    by_path = datasets.Dataset.from_dict({"image": [str(tmp_path / "red.png")]}).cast_column("image", datasets.Image())
    with Image.open(tmp_path / "red.png") as opened:
        given = [by_path, datasets.Dataset.from_list([{"image": picture}]), [{"image": picture}], [{"image": opened}]]
        first, *others = map(recipe_of, given)
    (tmp_path / "red.png").unlink()
    assert others == [first] * 3
    stored = base64.b64decode(rows_of(first)[0][0]["image"]["bytes"])
    assert Image.open(io.BytesIO(stored)).tobytes() == picture.tobytes()


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (lambda: [{"prompt": "a"}, "b"], "data.train, row 2: must be a dict"),
        (lambda: [{"prompt": "a", "x": {1}}], "data.train, row 1: the column 'x' holds a set"),
        (lambda: pd.DataFrame(), "data.train: has no rows"),
        (lambda: pd.DataFrame([[1, 2]], columns=["a", "a"]), "two columns called 'a'"),
        (lambda: as_dataset().to_iterable_dataset(), "may have no end"),
        (lambda: datasets.DatasetDict(a=as_dataset(), b=as_dataset()), "has no split train, only a, b"),
        (lambda: [{"name": "a.jsonl", "wieght": 1}], "unknown key data.train.0.wieght"),
        (lambda: [{"name": ROWS, "share": 1}], "unknown key data.train.0.share"),
    ],
)
def test_bad_rows_are_refused(train, message):
    with pytest.raises(InputError, match=message):
        recipe_of(train())


def test_a_moved_run_has_its_rows_and_notices_damage(tmp_path, monkeypatch):
    recipe, directory = recipe_of(ROWS), RunDirectory(tmp_path / "run")
    directory.path.mkdir()
    keep_python_inputs(directory, recipe)
    directory.recipe_file.write_bytes(recipe_text(recipe))
    moved = RunDirectory(directory.path.rename(tmp_path / "moved"))
    monkeypatch.setattr(given_rows, "_given", {})
    for load in (lambda: load_recipe(moved.recipe_file), lambda: load_recipe(stored_recipe(moved))):
        monkeypatch.setattr(given_rows, "_folders", {})
        assert rows_of(load()) == [FULL]
    (file,) = moved.path.glob("inputs/*.jsonl")
    file.write_text(file.read_text().replace("Bo", "Al"))
    with pytest.raises(InputError, match="does not match its hash"):
        rows_of(recipe)
    keep_python_inputs(moved, recipe_of(ROWS))
    assert not list(moved.checksums.find_errors())


def length(prompt, completion, row, scale=1):
    return scale * len(completion)


class Length:
    def __call__(self, completions, **kwargs):
        return [len(text) for text in completions]

    async def verl(self, data_source, solution_str, ground_truth, extra_info=None):
        return len(solution_str)


def grade(recipe):
    with Grader(recipe) as grader:
        return grader.grade([Attempt("q", "abc", {"prompt": "q", "answer": "7"})])[0]


def test_callables_of_every_kind_grade_in_another_process():
    scale = 10
    functions = [functools.partial(length, scale=2), Length(), Length().verl, lambda p, c, r: scale * length(p, c, r)]
    result = grade(load_recipe(BASE | {"environment": {"function": functions}}))
    assert result.components == {"length": 6, "Length": 3, "verl": 3, "lambda": 30}


def test_a_list_of_rewards_takes_callables():
    listed = [length, {"name": "short", "function": lambda p, c, r: 1, "weight": -2}, Length()]
    recipe = load_recipe(BASE | {"environment": listed}, [{"environment.rewards.short": {"function": length}}])
    assert grade(recipe).reward == 3 - 2 * 3 + 3
    assert load_recipe(BASE | {"environment": listed}) == load_recipe(BASE, [{"environment": {"rewards": listed}}])


def test_each_spelling_of_a_reward_gives_the_same_recipe():
    expected = load_recipe(BASE | {"environment": {"type": "python", "function": length}})
    for spelling in ({"environment": length}, {"environment": {"function": length}}):
        assert load_recipe(BASE | spelling) == expected == load_recipe(BASE, [spelling])
    assert load_recipe(BASE | {"environment": {"type": "math"}}, [{"environment.function": length}]) == expected
    assert recipe_of({"name": ROWS, "environment": length}).data.train.environment == expected.environment
    agent = load_recipe(BASE | {"environment": {"type": "agent", "function": "a.py:f"}}, [{"environment.function": id}])
    assert agent.environment.type == "agent"


def test_a_failure_names_the_function_and_a_missing_callable_says_what_to_do(monkeypatch):
    def misspelt(prompt, completion, row):
        return row["anser"]

    recipe = load_recipe(BASE | {"environment": misspelt})
    assert "'anser' (misspelt, line" in grade(recipe).error
    with pytest.raises(InputError, match="A job runs in another process"):
        resolve_for_job(BASE, [{"environment": misspelt}], print)
    monkeypatch.setattr(callables, "_packed", {})
    with pytest.raises(InputError, match=r"Pass misspelt again from Python.*my_file.py:misspelt"):
        grade(load_recipe(as_mapping(recipe)))


def test_tools_and_episodes_may_be_callables():
    notes = []

    def write(text: str):
        notes.append(text)

    def read():
        return notes

    class Game:
        def __init__(self, row):
            self.tools = [write, read]

        def step(self, reply):
            return Step(done=True)

    with_tools = load_recipe(BASE | {"environment": {"tools": [write, "calculator", read]}})
    first, shipped, second = with_tools.environment.tools
    assert (shipped, first.replace(":write", ":read")) == ("calculator", second)  # One copy holds both.
    assert episode_code(with_tools) != episode_code(load_recipe(BASE | {"environment": Game}))


def test_dicts_of_overrides_do_what_their_texts_do():
    texts = ["train.steps=3", "train.optimizer.lr=1e-6", "model.lora={}", "data.system_prompt=a: [b", "seed=4"]
    nested = {"train": {"steps": np.int64(3), "optimizer.lr": 1e-6}, "model": {"lora": {}}, "rollout": {}}
    base = BASE | {"train": {"epochs": 2, "batch_size": 4}, "rollout": {"max_new_tokens": 9}}
    assert load_recipe(base, [nested, {"data.system_prompt": "a: [b"}, "seed=4"]) == load_recipe(base, texts)


@pytest.mark.parametrize("text", ["null", "", "1e-6", "no", " a\n\nb ", "'quoted'", "é=#{"])
def test_text_in_a_dict_of_overrides_stays_that_text(text):
    recipe = load_recipe(BASE, [{"data.system_prompt": text, "model.chat_template_kwargs": {"x": [text], "y": text}}])
    assert (recipe.data.system_prompt, recipe.model.chat_template_kwargs) == (text, {"x": [text], "y": text})


def test_an_override_replaces_a_whole_dataset():
    base = BASE | {"data": {"train": {"name": "org/set", "split": "dev", "subset": "main"}}}
    assert load_recipe(base, [{"data": {"train": ROWS}}]) == recipe_of(ROWS)
    assert load_recipe(base, [{"data.train": {"name": Path("a.jsonl")}}]) == recipe_of("a.jsonl")


@pytest.mark.parametrize(
    ("override", "message"), [(3, "not an override"), ({1: 2}, "not a key"), ({"seed": id}, "seed")]
)
def test_bad_overrides_are_refused(override, message):
    with pytest.raises(InputError, match=message):
        override_texts([override])
