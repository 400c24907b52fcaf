"""`environment.rewards`: several rewards, each with a name, a weight and options."""

import json
import pickle
from dataclasses import replace

import numpy as np
import pytest
import yaml

from pawl.components.config.section import as_mapping
from pawl.components.errors import InputError
from pawl.components.metrics.sample_scores import score_groups
from pawl.components.metrics.summary import has_signal
from pawl.components.preflight.recipe import refuse_broken_code, try_everything
from pawl.components.recipe.keys import with_added_keys
from pawl.components.recipe.load import load_recipe
from pawl.components.recipe.presets import short_mapping
from pawl.components.records import Annotation, Grade
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.failures import check_gradings, outcomes_of
from pawl.components.rewards.grader import Grader
from pawl.components.rewards.identity import reward_key
from pawl.components.rewards.weighted_sum import logging_failures, summed
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.lineage import describe_lineage, fingerprint, obstacles, reward_changes
from pawl.components.runs.project_files import code_files
from pawl.components.storage.formats import decode_annotations, encode_annotations
from tests.components.rewards.test_failed_gradings import BROKEN, DECLINED, DOWN, advantages, settled
from tests.components.rewards.test_judge import judge  # noqa: F401
from tests.components.rewards.test_rewards import save_scorer
from tests.tiny import write_rows

JUDGE = {"type": "judge", "url": "http://localhost:1/v1", "model_name": "m"}


@pytest.fixture
def listing(toy):
    return lambda rewards, *overrides: load_recipe(toy | {"environment": {"rewards": rewards}}, overrides)


@pytest.fixture
def weighted(listing):
    """`weighted(a=2, b=0)` is a function from the values of those rewards to their grade."""

    def build(**weights):
        entries = listing(
            [{"function": f"m:{x}", "weight": weight} for x, weight in weights.items()]
        ).environment.rewards
        return lambda *values: summed(entries, [x if isinstance(x, Grade) else Grade(x) for x in values])

    return build


def test_a_list_needs_no_type_and_survives_every_form_that_a_recipe_takes(listing):
    recipe = listing(["m:f", {"function": "n:f", "options": {"x": 1}}, "math", JUDGE | {"name": "tone", "weight": 0}])
    entries = recipe.environment.rewards
    assert [(x.name, x.type, x.weight) for x in entries] == [
        ("f", "python", 1),
        ("f_1", "python", 1),
        ("math", "math", 1),
        ("tone", "judge", 0),
    ]
    assert [x.timeout for x in recipe.environment.single_rewards()] == [10, 10, 10, 600]
    stored = with_added_keys(yaml.safe_load(yaml.safe_dump(as_mapping(recipe))))
    assert load_recipe(stored) == load_recipe(short_mapping(recipe)) == pickle.loads(pickle.dumps(recipe)) == recipe


def test_overrides_name_a_reward_or_replace_a_single_one(listing, recipe_with):
    overrides = "environment.rewards.g.weight=0.5", "environment.rewards.0.options.k=2", "environment.timeout=3"
    more = "environment.rewards.g.function=n:h", "environment.rewards.g.timeout=7"
    environment = listing(["m:f", "m:g"], *overrides, *more).environment
    f, g = environment.rewards
    assert (f.weight, f.options, g.name, g.function, g.weight) == (1, {"k": 2}, "g", "n:h", 0.5)
    assert [x.timeout for x in environment.single_rewards()] == [3, 7]

    stored = as_mapping(recipe_with("environment.on_error=zero"))
    replaced = load_recipe(stored, [f"environment.rewards=[{json.dumps(JUDGE)}]"]).environment
    assert (replaced.on_error, replaced.single_rewards()[0].timeout) == ("zero", 600)
    own = recipe_with("data.train.environment={rewards: [math]}", "data.train.environment.rewards.math.weight=2")
    assert own.data.train.environment.rewards[0].weight == 2


@pytest.mark.parametrize(
    ("rewards", "override", "message"),
    [
        ([], "seed=0", "needs a reward whose weight is not 0"),
        (["m:f"], "environment.rewards.f.weight=0", "needs a reward whose weight is not 0"),
        (["m:f"], "environment.rewards.f.weight=.nan", r"rewards\.0\.weight: should be a finite"),
        (["m:f"], "environment.rewards.g.weight=1", "no reward is called g. The names are f"),
        (["m:f"], "environment.rewards.1.weight=1", "is a list of 1"),
        (["m:f"], "environment.rewards.f.name=a/b", r"rewards\.0\.name must be letters"),
        (["m:f"], "environment.rewards.f.on_error=zero", r"unknown key environment\.rewards\.0\.on_error"),
        (["m:f"], "environment.correct=g", "correct must be f"),
        (["m:f", {"function": "m:g", "name": "f"}], "seed=0", r"rewards\.1 is called f, as is rewards\.0"),
        ([{"weight": 2}], "seed=0", r"rewards\.0\.function is required"),
        (["m.py"], "seed=0", r"rewards\.0\.function must look like"),
        ([{"type": "episode"}], "seed=0", r"rewards\.0\.type must be python or math"),
        ([JUDGE | {"min_score": 11}], "seed=0", r"rewards\.0\.min_score must be below"),
        ("m:f", "seed=0", "rewards must be a list"),
    ],
)
def test_a_bad_list_is_refused_by_key(listing, rewards, override, message):
    with pytest.raises(InputError, match=message):
        listing(rewards, override)


def test_the_reward_is_the_weighted_sum_of_those_that_apply(weighted):
    grade = weighted(a=2, b=-0.5, c=0)
    whole = grade(Grade(3, {"x": 1, "y": 2}), 4, Grade(9, logged={"acc": 1}))
    assert (whole.reward, whole.components) == (4, {"a": 3, "b": 4})
    assert whole.logged == {"c": 9, "a/x": 1, "a/y": 2, "c/acc": 1}
    assert (grade(DECLINED, 4, 9).reward, grade(DECLINED, 4, 9).components) == (-2, {"b": 4})
    assert not grade(DECLINED, DECLINED, 9).applies
    assert (grade(DOWN, BROKEN, 9).error, grade(DOWN, 1, 9).transient) == ("b: broken", True)
    assert "not finite" in grade(1e308, 0, 0).error
    assert decode_annotations(*encode_annotations({"0-0": Annotation(grade=whole)}))["0-0"].grade == whole


def test_what_a_failed_reward_logged_is_not_taken_for_another_rewards_failure(weighted):
    grade = weighted(a=1)(replace(BROKEN, remarks={"note": "text"}))
    assert (grade.error, logging_failures(grade)) == ("a: broken", {})


@pytest.mark.parametrize("algorithm", ["grpo", "gdpo"])
def test_weight_0_changes_no_advantage_and_no_selection(weighted, recipe_with, algorithm):
    recipe, alone, beside = recipe_with(f"algorithm.type={algorithm}"), weighted(a=1), weighted(a=1, b=0)
    values, logged = [[0, 1, 3], [1, 1, 1]], [[5, BROKEN, -2], [0, DECLINED, 7]]
    groups = [list(map(beside, *pair)) for pair in zip(values, logged, strict=True)]
    assert advantages(recipe, *groups) == advantages(recipe, *(list(map(alone, x)) for x in values))
    assert [has_signal(settled(x)[0], algorithm == "gdpo") for x in groups] == [True, False]

    group, notes = settled(groups[0])
    message = check_gradings(recipe_with("environment.on_error=stop"), outcomes_of([group], notes))
    assert message == "The reward b, which is only logged, failed on 1 samples: broken"


def test_gdpo_weights_the_normalised_rewards_and_skips_those_that_do_not_apply_as_trl_does(weighted, recipe_with):
    values = np.array([[[1, 10], [0, 30], [0, np.nan], [2, 70]], [[1, np.nan], [0, np.nan], [3, 5], [3, 6]]])
    scaled = (values - np.nanmean(values, 1, keepdims=True)) / np.nanstd(values, 1, ddof=1, keepdims=True)
    total = np.nansum(scaled * [2, -0.5], 2).ravel()
    grade = weighted(a=2, b=-0.5)
    groups = [[grade(a, DECLINED if np.isnan(b) else b) for a, b in group] for group in values.tolist()]
    found = advantages(recipe_with("algorithm.type=gdpo", "algorithm.advantage.baseline=mean"), *groups)
    assert found == pytest.approx((total - total.mean()) / total.std(ddof=1), abs=1e-5)


@pytest.mark.parametrize("algorithm", ["grpo", "gdpo"])
def test_a_failed_sample_is_the_worst_also_under_a_negative_weight(weighted, recipe_with, algorithm):
    grade = weighted(a=1, b=-1)
    *others, failed = advantages(
        recipe_with(f"algorithm.type={algorithm}"), [grade(1, 2), grade(0, 9), grade(1, BROKEN)]
    )
    assert failed == min(others) < 0


def test_correct_may_name_a_reward_without_weight(weighted):
    grade = weighted(style=1, right=0)
    group, _ = settled([grade(0.3, x) for x in (1, 0, BROKEN, DECLINED)])
    assert [x.correct for x in score_groups([group], {"train": "right"})] == [True, False, False, None]


@pytest.fixture
def project(toy, tmp_path):
    """A recipe file whose rewards are in two folders, with files and helper modules of the same names."""
    bodies = {
        "one": "def score(completion, factor=1):\n    return None if completion == '?' else helper.VALUE * factor",
        "two": "def score(completions):\n    return [os._exit(1) if x == '8' else helper.VALUE for x in completions]",
    }
    for value, (name, body) in enumerate(bodies.items(), 1):
        (tmp_path / name).mkdir()
        (tmp_path / name / "helper.py").write_text(f"VALUE = {value}")
        (tmp_path / name / "own.py").write_text(f"import os, helper\n{body}\n")
    rewards = [
        {"type": "math", "weight": 2},
        {"name": "one", "function": "one/own.py:score", "weight": 0.5, "options": {"factor": 3}},
        {"name": "two", "function": "two/own.py:score", "weight": 0},
    ]
    rows = str(write_rows(tmp_path / "rows.jsonl", [{"prompt": "3 4", "answer": "7"}]))
    recipe = toy | {"data": {"train": rows}, "environment": {"rewards": rewards, "correct": "math"}}
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return tmp_path / "recipe.yaml"


def test_rewards_share_no_module_and_no_crash(project):
    recipe = load_recipe(project)
    with Grader(recipe) as grader:
        right, declined, crashed = grader.grade([Attempt("3 4", x, {"answer": "7"}) for x in "7?8"])
    assert (right.reward, right.components, right.logged) == (3.5, {"math": 1, "one": 3}, {"two": 2})
    assert (declined.reward, declined.components, declined.error) == (0, {"math": 0}, None)
    assert (crashed.reward, crashed.error) == (1.5, None) and "died" in crashed.remarks["two.error"]
    assert set(code_files(recipe).values()) == {project.parent / name / "own.py" for name in ("one", "two")}


@pytest.mark.workflow
def test_check_tries_each_reward_and_refuses_only_those_with_a_weight(project):
    inputs = open_inputs(load_recipe(project))
    (project.parent / "two/own.py").write_text("def score(completion, row):\n    return row['anser']")
    trials = try_everything(inputs)
    assert (trials.rewards[0].grade.reward, trials.rewards[0].grade.components) == (3.5, {"math": 1, "one": 3})
    assert "the reward two fails on this row: KeyError: 'anser'" in trials.notes[0]
    with pytest.raises(InputError, match="the reward two fails on this row"):
        try_everything(replace(inputs, recipe=load_recipe(project, ["environment.rewards.two.weight=1"])))


@pytest.mark.slow
@pytest.mark.usefixtures("bubblewrap")
def test_the_built_in_types_are_checked_and_graded_in_a_list(listing, judge, tmp_path):  # noqa: F811
    save_scorer(tmp_path / "scorer")
    scorer, row = {"type": "reward_model", "model": str(tmp_path / "scorer")}, {"prompt": "f", "tests": "assert good"}
    rewards = ["code", JUDGE | {"url": judge.url, "prompt": "{completion}\nScore: 7", "weight": 2}, scorer]
    data = f"data.train={write_rows(tmp_path / 'rows.jsonl', [row])}", "data.validation=null"
    inputs = open_inputs(listing(rewards, *data))
    assert any("reward_model was not called" in note for note in try_everything(inputs).notes)

    attempts = [Attempt("f", f"good = {x}", row) for x in (True, False)]
    with Grader(inputs.recipe) as grader:
        grader.require_code(inputs.reward_code)
        grades = grader.grade(attempts)
    alone = load_recipe(as_mapping(inputs.recipe) | {"environment": scorer})
    scores = [x.reward for x in alone.environment.build(alone).grade(attempts)]
    for grade, passes, score in zip(grades, (1, 0), scores, strict=True):
        assert grade.components == pytest.approx({"code": passes, "judge": 0.7, "reward_model": score}, abs=1e-5)
        assert grade.reward == pytest.approx(passes + 1.4 + score, abs=1e-5)


def test_early_stopping_must_name_a_reward_that_exists(listing, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "3 4", "answer": "7"}])

    def inputs(name):
        stopping = f"train.early_stopping={{metric: train/rewards/{name}, target: 1}}"
        return open_inputs(listing(["math"], f"data.train={rows}", "data.validation=null", stopping))

    refuse_broken_code(inputs("math"))
    with pytest.raises(InputError, match=r"early_stopping\.metric names rewards/maths\. The reward returned math"):
        refuse_broken_code(inputs("maths"))


def test_the_lineage_follows_weights_and_code_but_not_paths(listing, tmp_path):
    for name in ("a", "b"):
        (tmp_path / f"{name}.py").write_text("f = g = lambda completion: 1")
    first = open_inputs(listing([{"name": "own", "function": f"{tmp_path}/a.py:f"}]))
    moved, other = (
        open_inputs(listing([{"name": "own", "function": f"{tmp_path}/{x}"}])) for x in ("b.py:f", "a.py:g")
    )
    halved = replace(first, recipe=load_recipe(as_mapping(first.recipe), ["environment.rewards.own.weight=0.5"]))

    for identity in (fingerprint, lambda x: reward_key(x.recipe, x.reward_code)):
        assert identity(first) == identity(moved) and len(set(map(identity, (first, other, halved)))) == 3
    assert halved.draws_key(range(4)) == first.draws_key(range(4))
    before, *later = map(describe_lineage, (first, moved, other, halved))
    assert [obstacles(before, x) for x in later] == [[], [], []]
    assert [reward_changes(before.rewards[0], x.rewards[0]) for x in later] == [
        [],
        ["its code or model has changed"],
        ["environment.rewards.own.weight was 1.0 and is now 0.5"],
    ]
