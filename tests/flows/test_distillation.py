"""Whole runs with teachers in their own pools."""

import json

import psutil
import pytest
from transformers import AutoModelForCausalLM

from pawl import pipelines
from pawl.components.errors import InputError
from pawl.components.records import Sampling
from tests.reference import plain_logprobs
from tests.runs import assert_same_run, descendants, read_lines, untimed_metrics
from tests.tiny_vlm import picture_recipe

pytestmark = pytest.mark.usefixtures("prefect_server", "cluster")
SHORT = "train.steps=5", "checkpoint.every=2", "validation.every=3"


@pytest.fixture(scope="module")
def recipes(school, tmp_path_factory):
    (base, teachers), matrix = school, str(tmp_path_factory.mktemp("matrix") / "projection.safetensors")
    pipelines.build_projection(base["model"]["name"], teachers["foreign"], matrix)
    routed = [{"name": teachers["copy"], "datasets": ["train.0", "validation.0"]}, teachers["next"]]
    sampled = base | {"rollout": {"prompts_per_step": 20, "samples_per_prompt": 8, "max_new_tokens": 2}}
    graded = sampled | {"environment": {"type": "python", "function": f"{teachers['copy']}/../reward.py:score"}}
    fixed = base | {"train": base["train"] | {"batch_size": 10}}
    combined = [{"name": teachers["foreign"], "projection": matrix}, {"name": teachers["copy"], "weight": 0.1}]
    return {
        "opd": graded | {"algorithm": {"type": "opd", "teachers": routed, "advantage": {"whiten": True}}},
        "distillation": graded | {"algorithm": {"type": "distillation", "teachers": routed}},
        "across": sampled
        | {"algorithm": {"type": "opd", "teachers": teachers["foreign"], "advantage": {"whiten": True}}},
        "off_policy": fixed | {"algorithm": {"type": "off_policy_distillation", "teachers": routed}},
        "xtoken": fixed | {"algorithm": {"type": "xtoken", "teachers": combined}},
    }


def cached_shares(run_dir):
    """By step, for the teachers that had rows in it."""
    return [
        {x for key, x in line.items() if key.startswith("cache/")} for line in read_lines(run_dir / "metrics.jsonl")
    ]


@pytest.mark.parametrize(
    "name",
    [
        *(pytest.param(x, marks=pytest.mark.distillation) for x in ("opd", "xtoken")),
        *(pytest.param(x, marks=pytest.mark.algorithms) for x in ("distillation", "off_policy")),
    ],
)
def test_killed_teachers_and_trainers_change_no_bit(recipes, tmp_path, name):
    def settings(run):
        return [*SHORT, f"algorithm.cache={tmp_path / run}-cache"] if name in ("xtoken", "off_policy") else SHORT

    pipelines.train(recipes[name], *settings("whole"), run_dir=tmp_path / "whole")
    victims, notes = {1: "Teacher1", 3: "Trainer"}, []

    def listener(event):
        notes.append(str(event))
        if victim := victims.pop(getattr(event, "step", None), None):
            descendants(psutil.Process(), f"ray::Pawl{victim}")[-1].kill()

    pipelines.train(recipes[name], *settings("killed"), run_dir=tmp_path / "killed", listener=listener)
    assert_same_run(tmp_path / "killed", tmp_path / "whole")
    assert "Replayed step 3." in notes and any("teacher1 pool" in note for note in notes)
    first, *_, last = untimed_metrics(tmp_path / "whole")
    measure = "validation/teacher_gap" if "rollout" in recipes[name] else "validation/loss"
    assert last[measure] != first[measure]
    if measure == "validation/loss":
        assert last[measure] == pytest.approx(pipelines.evaluate(tmp_path / "whole")[measure], rel=1e-5)


@pytest.mark.distillation
def test_the_second_epoch_and_a_second_student_use_the_cache(recipes, school, tmp_path):
    settings = (
        f"algorithm.cache={tmp_path / 'cache'}",
        "data.validation=null",
        "algorithm.teachers.0.datasets=[train.0]",
    )
    pipelines.train(recipes["off_policy"], *settings, "train.epochs=2", run_dir=tmp_path / "first")
    assert cached_shares(tmp_path / "first") == [{0}, {0}, {1}, {1}]
    second = f"model.name={school[1]['next']}", "train.epochs=1", "resources.colocate=false"
    pipelines.train(recipes["off_policy"], *settings, *second, run_dir=tmp_path / "second")
    assert cached_shares(tmp_path / "second") == [{1}, {1}]


@pytest.mark.distillation
def test_without_a_reward_and_ahead_of_training_a_foreign_teacher_closes_the_gap(recipes, tmp_path):
    settings = "train.steps=16", "rollout.max_age=1", "validation.temperature=1", "validation.samples_per_prompt=4"
    pipelines.train(recipes["across"], *settings, run_dir=tmp_path)
    first, *_, last = untimed_metrics(tmp_path)
    assert last["validation/teacher_gap"] < 0.7 * first["validation/teacher_gap"] and last["train/age/max"] == 1
    assert not {"train/reward", "validation/accuracy"} & last.keys()
    assert pipelines.evaluate(tmp_path, against="base")["difference/teacher_gap/high"] < 0


@pytest.mark.algorithms
@pytest.mark.parametrize(("name", "steps"), [("opd", 150), ("distillation", 60)])
def test_a_student_learns_both_tasks_from_teachers_that_each_know_one(recipes, school, tmp_path, name, steps):
    def accuracies(model):
        files = school[0]["data"]["validation"]
        recipe = recipes[name] | {"algorithm": {"type": "grpo"}}
        return [pipelines.evaluate(recipe, model=model, data=file)["validation/accuracy"] for file in files]

    pipelines.train(recipes[name], f"train.steps={steps}", "validation.every=1000", run_dir=tmp_path)
    found = [accuracies(model) for model in (school[1]["copy"], school[1]["next"], "base", tmp_path)]
    print(found)
    assert found[:2] == [[1, 0], [0, 1]] and max(found[2]) <= 0.2 and min(found[3]) >= 0.8


@pytest.mark.algorithms
def test_an_xtoken_run_on_two_ranks_with_a_sharded_teacher_verifies_and_forks(recipes, tmp_path):
    settings = *SHORT, "algorithm.cache_gb=0", "train.steps=4"
    pipelines.train(recipes["xtoken"], *settings, run_dir=tmp_path / "one")
    layout = "train.backend.workers=2", "algorithm.teachers.0.workers=2", "algorithm.teachers.0.shard=true"
    pipelines.train(recipes["xtoken"], *settings, *layout, run_dir=tmp_path / "two")
    for one, two in zip(untimed_metrics(tmp_path / "one"), untimed_metrics(tmp_path / "two"), strict=True):
        assert [two[x] for x in one if x.endswith("loss")] == pytest.approx(
            [one[x] for x in one if x.endswith("loss")], rel=1e-3
        )
    assert pipelines.verify(tmp_path / "one").items() >= {"faults": [], "replayed_step": 4}.items()
    with pytest.raises(InputError, match="Fork at a checkpoint"):
        pipelines.fork(tmp_path / "one", "algorithm.teachers.1.weight=1", at_step=3)
    assert pipelines.fork(tmp_path / "one", "algorithm.teachers.1.weight=1", at_step=2)["step"] == 4


GAME = """
class Game:
    def __init__(self, row):
        self.turns = 0

    def step(self, reply):
        self.turns += 1
        return Step("next 2", reward=float("1" in reply), done=self.turns == 3)
"""


@pytest.mark.episodes
@pytest.mark.parametrize("teacher", ["copy", "foreign"])
def test_episodes_have_a_teacher_in_every_turn_beside_their_reward(playing, school, tmp_path, teacher):
    recipe = playing(GAME, {"type": "episode", "episode": "OWN:Game"}, [{"prompt": "copy 1"}], samples_per_prompt=16)
    recipe["algorithm"] = {"type": "opd", "teachers": school[1][teacher], "reward_coef": 0.5}
    settings = "train.steps=2", "rollout.max_age=1", "algorithm.advantage={baseline: none, scale: none}"
    pipelines.train(recipe, *settings, run_dir=tmp_path / "run")
    first = untimed_metrics(tmp_path / "run")[0]
    assert first["train/avg_turns_per_sample"] == 3 and first["train/teacher_gap"] > 1
    assert first["train/teacher_coverage"] > (0.99 if teacher == "copy" else 0.6)
    models = [AutoModelForCausalLM.from_pretrained(x) for x in (school[1]["copy"], recipe["model"]["name"])]
    for row in read_lines(tmp_path / "run/rollouts/step-000001.jsonl") if teacher == "copy" else ():
        mask = [any(start <= at < end for start, end in row["trained_spans"]) for at in range(len(row["token_ids"]))]
        theirs, own = (plain_logprobs(model, row["token_ids"], mask, Sampling()) for model in models)
        assert row["advantage"] == pytest.approx((theirs - own).mean().item() + 0.5 * row["reward"], abs=1e-4)


@pytest.mark.images
def test_a_vision_language_teacher_sees_the_images(tmp_path):
    recipe = picture_recipe(tmp_path, "qwen2_vl")
    algorithm = json.dumps({"type": "distillation", "teachers": recipe["model"]["name"]})
    pipelines.train(recipe, f"algorithm={algorithm}", "train.steps=1", run_dir=tmp_path / "run")
    step = untimed_metrics(tmp_path / "run")[1]
    assert abs(step["train/teacher_gap"]) < 1e-5 and abs(step["train/kd_loss"]) < 1e-6  # It is the student itself.
