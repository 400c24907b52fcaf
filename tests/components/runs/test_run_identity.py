"""A run is never taken for another, and a command that trains nothing changes nothing."""

import json
from datetime import date

import pytest

from pawl.components.core import files
from pawl.components.core.pins import NO_PINS, Pins, pinned
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.resume_rules import fixed_settings
from pawl.components.runs import lineage
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.lineage import reward_settings
from pawl.components.runs.resume import start_or_resume
from pawl.components.runs.stored_recipes import RecipeOrigin, stored_pins
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage
from pawl.pipelines.launch.recipe_source import recipe_origin
from tests.stored_runs import copy_run

JUDGE = {"type": "judge", "url": "http://127.0.0.1:1/v1", "model_name": "judge"}


def every_file(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files.files_in(folder)}


@pytest.fixture
def stored(tmp_path):
    """`stored(name)` gives a copy of a stored run, and a function that continues it and returns the notes."""

    def copy(name):
        run_dir, moved = copy_run(name, tmp_path / "runs")
        directory, text = RunDirectory(run_dir), (run_dir / "recipe.yaml").read_bytes()
        (tmp_path / "given.yaml").write_bytes(text)

        def go_on(*overrides, origin=None):
            notes = []
            start_or_resume(
                directory, open_inputs(load_recipe(tmp_path / "given.yaml", [*moved, *overrides])), notes.append, origin
            )
            return notes

        return directory, go_on

    return copy


@pytest.fixture
def other_reward(tmp_path):
    (tmp_path / "other.py").write_text("def other(prompt, completion, row):\n    return 1.0\n")
    return f"environment.function={tmp_path}/other.py:other"


def test_a_finished_run_stays_as_it_is_and_refuses_another_reward(stored, other_reward):
    directory, go_on = stored("grpo-bfloat16")
    before = every_file(directory.path)
    assert go_on("validation.every=3", "environment.timeout=77", "environment.on_error=lowest") == []
    with pytest.raises(InputError, match=r"no step left to train.*\n  it was \w+ and is now other"):
        go_on(other_reward)
    assert every_file(directory.path) == before


def test_a_fixed_reward_is_announced_and_recorded(stored, other_reward):
    directory, go_on = stored("grpo-killed")
    (note,) = go_on(other_reward)
    assert note.startswith("The reward differs from step 4 on") and "other" in note
    assert [reward.from_step for reward in directory.read_lineage().rewards] == [1, 4]
    assert go_on("environment.on_error=lowest") == ["environment.on_error was exclude and is lowest from step 4 on."]
    assert [reward.from_step for reward in directory.read_lineage().rewards] == [1]  # `other` trained no step.


def test_ending_a_run_early_does_not_record_a_reward_that_trained_nothing(stored, other_reward):
    directory, go_on = stored("grpo-killed")
    with pytest.raises(InputError, match="no step left to train"):
        go_on("train.steps=3", other_reward)
    assert "other" not in directory.recipe_file.read_text()


def test_another_recipe_file_does_not_take_over_a_default_directory(stored, other_reward, tmp_path):
    directory, go_on = stored("grpo-killed")
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "recipe.yaml").touch()

    def origin(name, is_default=True):
        return recipe_origin(tmp_path / name / "recipe.yaml", directory.path, is_default)

    go_on(origin=origin("a"))
    for other in (origin("b"), recipe_origin({}, directory.path, True), recipe_origin("gsm8k", directory.path, True)):
        with pytest.raises(InputError, match=f"run of another recipe, {tmp_path}/a/recipe.yaml"):
            go_on(origin=other)
    go_on(origin=origin("b", is_default=False))  # Naming the directory is a choice, and leaves it with its owner.
    go_on(other_reward, origin=origin("a"))

    (tmp_path / "a/recipe.yaml").unlink()  # The file may have moved, but then its reward is the same.
    with pytest.raises(InputError, match="run of another recipe"):
        go_on(origin=origin("b"))
    go_on(other_reward, origin=origin("b"))
    assert directory.read_lineage().recipe_file == "../../b/recipe.yaml"


def test_another_callable_continues_a_run_only_in_a_directory_that_was_named(stored):
    directory, go_on = stored("grpo-killed")
    default, named = (recipe_origin({}, directory.path, is_default) for is_default in (True, False))
    other = {"environment.function": lambda prompt, completion, row: 1.0}
    with pytest.raises(InputError, match=r"(?s)trained with another reward.*Give a new run_dir"):
        go_on(other, origin=default)
    assert "differs from step 4 on" in go_on(other, origin=named)[0]
    assert "differs from step 4 on" in go_on(other, origin=default)[0]


def test_a_job_names_its_original_recipe(monkeypatch):
    assert RecipeOrigin.of_job() is None
    monkeypatch.setenv(*RecipeOrigin("../../a.yaml", True).as_variables().popitem())
    assert RecipeOrigin.of_job() == RecipeOrigin("../../a.yaml", True)


@pytest.mark.parametrize(
    ("change", "stops_the_run", "is_another_reward"),
    [
        ({"url": "http://127.0.0.1:2/v1", "key_variable": "KEY", "retries": 9, "concurrency": 2}, False, False),
        ({"request_timeout": 1, "on_error": "zero", "request": {"max_tokens": 9000}}, False, False),
        ({"request": {"temperature": 1}}, False, True),
        ({"max_score": 5}, True, True),
    ],
)
def test_which_settings_of_a_judge_may_change(toy, change, stops_the_run, is_another_reward):
    recipes = [load_recipe(toy | {"environment": JUDGE | changed}) for changed in ({}, change)]
    before, after = (Lineage(settings=fixed_settings(recipe)) for recipe in recipes)
    before.settings["environment.url"] = JUDGE["url"]  # As the first release stored it.
    assert bool(lineage.obstacles(before, after)) == stops_the_run
    assert (reward_settings(recipes[0]) != reward_settings(recipes[1])) == is_another_reward


def test_the_reward_of_one_dataset_counts_as_the_recipes_does(toy):
    def settings(most):
        rows = {"name": toy["data"]["train"], "environment": JUDGE | {"max_score": most}}
        return reward_settings(load_recipe({"model": toy["model"], "data": {"train": rows}}))

    assert settings(5) != settings(10)


def test_a_run_keeps_its_first_date(stored):
    directory, go_on = stored("grpo-killed")
    with pinned(Pins(date="2026-01-02")):
        go_on()
    with pinned(stored_pins(directory)):
        assert open_inputs(load_recipe(directory.recipe_file)).train.renderer.today == date(2026, 1, 2)
    with pinned(NO_PINS):
        assert stored_pins(directory).conflicts_with(open_inputs(load_recipe(directory.recipe_file)).pins)


def test_a_released_run_continues_from_the_commit_that_it_recorded(stored):
    directory, _ = stored("grpo-killed")
    directory.update_lineage(model_commit="a" * 40)
    directory.recipe_file.write_text(json.dumps({"model": {"name": "me/model", "revision": None}, "algorithm": {}}))
    assert stored_pins(directory) == Pins({"me/model@main": "a" * 40})


def test_pruning_a_checkpoint_keeps_what_the_user_put_there(stored):
    directory, _ = stored("grpo-bfloat16")
    (directory.checkpoints.path(4) / "converted").mkdir()
    (directory.checkpoints.path(4) / "converted/model.gguf").write_text("mine")
    directory.remove_checkpoint(4)
    (kept,) = files.files_in(directory.kept_folder)
    assert kept.parts[-4:] == ("checkpoints", "step-000004", "converted", "model.gguf")
    assert 4 not in directory.checkpoints.steps()
