"""The parts of a sweep that need no workers."""

import copy
import json
import os
from dataclasses import replace

import pytest

from pawl.components.core.handles import Batch, Progress, TrainedStep
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.records import Update
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.lineage import describe_lineage
from pawl.components.runs.sweeps.grid import combinations, split_values
from pawl.components.runs.sweeps.halving import Halving, checked_halving
from pawl.components.runs.sweeps.record import SweepRecord, folder_name
from pawl.components.runs.sweeps.shared_journal import SharedJournal, SharedStages
from pawl.components.storage.formats import StepRecord
from pawl.components.storage.run_directory import RunDirectory


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1e-6, 3e-6", ["1e-6", "3e-6"]),
        ("[0.9,0.95],[0.9,0.99]", ["[0.9,0.95]", "[0.9,0.99]"]),
        ("null,{a: [1, 2], b: '],'}", ["null", "{a: [1, 2], b: '],'}"]),
        (r'"a, \", b",c', [r'"a, \", b"', "c"]),
        ("'it''s, so',don't,won't", ["'it''s, so'", "don't", "won't"]),
        (" an [open one ", [" an [open one "]),
        ("", [""]),
    ],
)
def test_values_are_split_outside_brackets_and_quotes(text, values):
    assert split_values(text) == values


def test_combinations_keep_plain_overrides_and_their_order(toy):
    grid = combinations(["seed=0,1", "train.steps=2", 'data.system_prompt="a, b",c'])
    recipes = [load_recipe(toy, x.overrides) for x in grid]
    assert [(x.seed, x.data.system_prompt, x.train.steps) for x in recipes] == [
        (seed, prompt, 2) for seed in (0, 1) for prompt in ("a, b", "c")
    ]
    assert grid[1].values == {"seed": "0", "data.system_prompt": "c"}


def test_a_list_in_a_dict_is_swept_unless_its_key_takes_a_list(toy):
    given = {"train": {"optimizer": {"lr": [1e-6, 3e-6], "betas": [0.8, 0.9]}}, "rollout.stop_strings": [["a"], []]}
    recipes = [load_recipe(toy, x.overrides) for x in combinations([given])]
    assert [(x.train.optimizer.lr, x.train.optimizer.betas, x.rollout.stop_strings) for x in recipes] == [
        (lr, (0.8, 0.9), stop) for lr in (1e-6, 3e-6) for stop in (("a",), ())
    ]


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({"data.train": [{"prompt": "a"}, {"prompt": "b"}]}, 1),
        ({"data": {"train": {"prompt": ["a", "b"]}}}, 1),
        ({"data.train": [[{"prompt": "a"}], [{"prompt": "b"}]]}, 2),
        ({"environment.function": [lambda completion: 1, lambda completion: 2]}, 2),
    ],
)
def test_rows_are_one_value_and_callables_can_be_swept(toy, given, count):
    assert len({repr(load_recipe(toy, x.overrides)) for x in combinations([given])}) == count


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["seed=1,,2"], "empty"),
        (["seed=1,2", "seed=3"], "twice"),
        (["train.optimizer.betas=[1,2"], "not closed"),
        (["seed"], "not an override"),
        ([{"seed": []}], "from 1 to"),
        ([{"seed": range(10**12)}], "from 1 to"),
        ([f"{key}=1,2" for key in "abcdefghijklmnopqrstuvwxyz"], "at most 1000"),
    ],
)
def test_bad_values_are_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        combinations(overrides)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        ({"train.optimizer.lr": "1e-6", "seed": "0"}, "lr-1e-6_seed-0"),
        ({"rollout.top_p": "0.9", "validation.top_p": "1"}, "rollout.top_p-0.9_validation.top_p-1"),
        ({"model.name": "../org/Model/"}, "model.name-Model"),
        ({"data.system_prompt": "a b\n$(c)/.."}, "system_prompt-"),
        ({"data.system_prompt": "x" * 999}, "system_prompt-" + "x" * 40),
        ({}, "run"),
    ],
)
def test_a_folder_has_a_short_plain_name(values, name):
    assert folder_name(values) == name


def test_a_run_keeps_its_folder_and_no_two_runs_have_the_same(tmp_path):
    record = SweepRecord(tmp_path)
    assert record.admit([({"p": "a b"}, "1"), ({"p": "A?b"}, "2")]) == ["p-a-b", "p-A-b_2"]
    record.write()
    more_keys = [({"p": "A?b", "seed": "1"}, "3"), ({"p": "A?b", "seed": "0"}, "2")]
    assert SweepRecord(tmp_path).admit(more_keys) == ["p-A-b_seed-1", "p-A-b_2"]
    assert SweepRecord(tmp_path).admit([({"p": "A?b"}, "with more steps")]) == ["p-A-b_2"]


def test_a_file_of_the_users_is_not_taken_for_the_record(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"sweep": []}))
    with pytest.raises(InputError, match="exists already"):
        SweepRecord(tmp_path).check()


def test_halving_keeps_the_better_half_of_the_sound_runs():
    rule = Halving(3, "train/reward", higher_is_better=True)
    assert rule.steps(24) == [3, 6, 12]
    lines = [{"step": step, "train/reward": float(step)} for step in range(1, 9)]
    assert (rule.score(lines, 4), rule.score(lines[:1], 4)) == (3.5, 1)
    assert rule.score([{"step": 1, "train/reward": None}], 4) is None
    scores = {"a": -1.0, "b": None, "c": 9.0, "d": -1.0, "e": 0.0}
    assert rule.survivors(scores) == ["a", "c", "e"]
    assert rule.survivors(scores, unsound={"c"}) == ["a", "d", "e"]
    assert replace(rule, higher_is_better=False).survivors(scores) == ["a", "d", "e"]


def test_halving_is_refused_where_it_could_not_rank_the_runs(recipe_with):
    same, other = ((recipe_with("validation.every=2"), (reward, None)) for reward in "ab")
    assert checked_halving(2, None, None, [same, same], 8) == Halving(2, "validation/accuracy", True)
    assert not checked_halving(1, "train/entropy", "min", [same, other], 8).higher_is_better
    for message, arguments in {
        "multiple": (3, None, None, [same]),
        "before the last": (8, None, None, [same]),
        "cannot rank": (2, None, None, [same, other]),
        "--metric.*train/reward": (2, "train/rewrd", None, [same]),
        "--goal is required": (2, "train/entropy", None, [same]),
    }.items():
        with pytest.raises(InputError, match=message):
            checked_halving(*arguments, 8)


@pytest.fixture(scope="module")
def inputs(toy):
    return open_inputs(load_recipe(toy))


@pytest.fixture
def journal(toy, inputs, tmp_path):
    def open_journal(name, *overrides, placement=1, has_kin=True):
        own, directory = copy.copy(inputs), RunDirectory(tmp_path / name)
        object.__setattr__(own, "recipe", load_recipe(toy, overrides))
        directory.write_lineage(replace(describe_lineage(own), run_id=name))
        return SharedJournal(directory, own, SharedStages(tmp_path), placement, has_kin)

    return open_journal


def finish(journal, step, stage, *needs):
    journal.finish(entry := journal.entry(step, stage), Batch(step, (), needs))
    return entry


def train(journal, step, rate):
    trained = TrainedStep(Batch(step, [step], ()), Progress(step, step), {})
    journal.record_trained(StepRecord(trained, [Update([], {"policy": rate})]))


@pytest.mark.parametrize(
    ("override", "shared"),
    [
        ("train.optimizer.lr=0.5", ["generate", "logprob"]),
        ("train.microbatch_tokens=64", ["generate"]),
        ("rollout.engine.max_sequences=3", []),
        ("model.lora={}", []),
        ("model.config_overrides={rms_norm_eps: 0.1}", []),
    ],
)
def test_the_first_step_is_shared_unless_it_would_be_computed_otherwise(journal, override, shared):
    first, second = journal("a"), journal("b", override)
    entries = {stage: finish(first, 1, stage) for stage in ("generate", "logprob", "pack")}
    assert [stage for stage, entry in entries.items() if second.result(entry)] == shared
    assert journal("c", placement=2).result(entries["generate"]) is None


def test_later_steps_are_shared_until_the_updates_first_differ_even_after_pruning(journal):
    first, second, entries = journal("a"), journal("b", "train.schedule.decay=cosine"), []
    for step in range(1, 6):
        entries.append(finish(first, step, "generate"))
        first.forget_through(step - 1)
        train(first, step, 1.0)
    taken = []
    for step, entry in enumerate(entries, 1):
        taken.append(second.result(entry) is not None)
        train(second, step, 0.5 if step == 3 else 1.0)
    assert taken == [True, True, True, False, False]

    other = journal("c", "train.max_grad_norm=0.1")
    train(other, 1, 1.0)
    assert other.result(entries[1]) is None
    SharedStages(first.folder.parents[1]).forget_later_steps()
    train(later := journal("d"), 1, 1.0)
    assert [later.result(entry) is not None for entry in entries[:2]] == [True, False]


def test_grades_are_not_taken_for_other_samples_of_the_same_name(journal):
    first, second, third = journal("a"), journal("b"), journal("c")
    for run, content in ((first, "x"), (second, "y"), (third, "x")):
        samples = finish(run, 1, "generate")
        (run.folder / samples / "group-000000.safetensors").write_text(content)
    grades = finish(first, 1, "score", samples)
    assert second.result(grades) is None
    assert third.result(grades)


def test_a_damaged_or_reopened_entry_is_not_taken(journal):
    first, second = journal("a"), journal("b")
    damaged, reopened = finish(first, 0, "validate-generate"), finish(first, 1, "generate")
    os.truncate(first.folder / damaged / "done.json", 5)
    first.reopen(Batch(1, (), (reopened,)))
    assert [run.result(entry) for run, entry in ((second, damaged), (second, reopened), (first, reopened))] == [
        None
    ] * 3
