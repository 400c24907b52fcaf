from dataclasses import replace
from pathlib import Path

import pytest

from pawl.components.config.schema import EarlyStoppingSettings
from pawl.components.errors import InputError
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.logged_metrics import logged_metrics, stopping_rule
from pawl.components.runs.early_stopping import EarlyStopping, judge
from pawl.components.runs.stored_recipes import stored_recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.storage.run_records import Lineage, ParentRun, RewardVersion

RULE = EarlyStoppingSettings(metric="train/reward", higher_is_better=True)
ON_POLICY = {"model": {"name": "m"}, "data": {"train": "a.jsonl", "validation": "b.jsonl"}}


@pytest.mark.parametrize(
    ("values", "settings", "stop", "best"),
    [
        ([1, 2, 2, 1, 9], {"patience": 2}, 3, 1),
        ([1, 0, 2, 0, 3, 0], {"patience": 2}, None, 4),
        ([1, 1.1, 1.2, 9], {"patience": 2, "min_delta": 0.5}, 2, 2),
        ([1, 1.3, 1.6, 1.9], {"patience": 2, "min_delta": 0.5}, None, 3),  # Small gains add up.
        ([3, 2, None, None], {"patience": 2, "higher_is_better": False}, 3, 1),
        ([0, 0.5, 1], {"target": 0.5}, 1, 1),
        ([3, 2, 0], {"target": 0, "higher_is_better": False}, 2, 2),
        ([0, 1, 0, 0.8, 0.8], {"target": 0.75, "window": 2}, 4, 4),
    ],
)
def test_the_first_stop_and_the_best_step(values, settings, stop, best):
    standings = [judge(list(enumerate(values))[: n + 1], replace(RULE, **settings)) for n in range(len(values))]
    assert next((n for n, x in enumerate(standings) if x.stop_reason), None) == stop
    assert standings[-1 if stop is None else stop].best.step == best


@pytest.mark.parametrize(
    ("overrides", "metric", "higher"),
    [
        ([], "validation/accuracy", True),
        (["data.validation=null"], "train/reward", True),
        (["algorithm.type=sft"], "validation/loss", False),
        (["algorithm.type=dpo", "data.validation=null"], "train/loss", False),
        (["train.early_stopping.metric=train/rewards/low_loss"], "train/rewards/low_loss", True),
        (["train.early_stopping.metric=validation/truncation_rate"], "validation/truncation_rate", False),
    ],
)
def test_the_default_metric_and_direction(overrides, metric, higher):
    rule = stopping_rule(load_recipe(ON_POLICY, ["train.early_stopping.patience=2", *overrides]))
    assert (rule.metric, rule.higher_is_better) == (metric, higher)


@pytest.mark.parametrize(
    ("rule", "others", "message"),
    [
        ("{}", [], "needs a patience or a target"),
        ("{target: 1, min_delta: 0.1}", [], "min_delta has no effect"),
        ("{target: 1, metric: validation/acuracy}", [], "Did you mean validation/accuracy"),
        ("{target: 1, metric: reward}", [], "train/reward or validation/reward"),
        ("{target: 1, metric: validation/loss}", [], "never logs validation/loss"),
        ("{target: 1, metric: train/reward}", ["algorithm.type=sft"], "never logs train/reward"),
        ("{target: 1, metric: validation/reward}", ["data.validation=null"], "needs data.validation"),
        ("{target: 1, metric: train/entropy}", [], "higher_is_better is required"),
    ],
)
def test_a_rule_that_cannot_work_is_refused(rule, others, message):
    with pytest.raises(InputError, match=message):
        load_recipe(ON_POLICY, [f"train.early_stopping={rule}", *others])


@pytest.mark.parametrize("name", ["grpo-bfloat16", "ppo", "xtoken"])
def test_the_known_metrics_are_those_of_stored_runs(name):
    directory = RunDirectory(Path(__file__).parents[2] / "fixtures/runs/format-1" / name)
    logged = {x for line in directory.metrics.read() for x in line if x.startswith(("train/", "validation/"))}
    known = logged_metrics(load_recipe(stored_recipe(directory)))
    newer = {f"validation/{x}" for x in ("reward", "graded_rows", "correct_samples")}
    assert logged <= known and known - logged <= newer


@pytest.mark.parametrize(
    ("history", "stops", "best"),
    [
        ({}, True, 1),
        ({"idle": 2}, False, 3),
        ({"rewards": None}, False, 3),
        ({"parent": ParentRun("id", 4, None, "parent", {})}, False, 1),
    ],
)
def test_a_warm_up_or_a_new_reward_restarts_the_count_and_a_fork_takes_a_step(tmp_path, history, stops, best):
    directory, idle = RunDirectory(tmp_path), history.get("idle", 0)
    rewards = tuple(RewardVersion(step, "f", None) for step in ((1, 3) if "rewards" in history else (1,)))
    directory.write_lineage(Lineage(rewards=rewards, parent=history.get("parent")))
    for step, reward in enumerate([9, 1, 1, 1], 1):
        updates = int(step > idle)
        directory.metrics.append(step, {"train/reward": reward, "train/updates": updates, "train/global_valid_toks": 9})
    recipe = load_recipe(ON_POLICY, ["train.early_stopping={patience: 2, metric: train/reward}"])
    standing = EarlyStopping(recipe, directory).standing
    assert (bool(standing.stop_reason), standing.best.step) == (stops, best)
