"""What is refused before a run with teachers begins, and where teachers are placed."""

import json
import shutil
from unittest.mock import Mock

import pytest

from pawl import pipelines
from pawl.components.config.derived import teachers_of
from pawl.components.config.schema import HealthSettings
from pawl.components.errors import InputError
from pawl.components.metrics.health import diagnose
from pawl.components.recipe.load import load_recipe
from pawl.components.runs.inputs import open_inputs
from pawl.components.runs.lineage import describe_lineage, differences
from pawl.infra.cluster.placement import Hardware, plan_placement
from tests.teachers import save_model
from tests.tiny import tiny_tokenizer

BASE = {"model": {"name": "student"}, "data": {"train": ["a.jsonl", "b.jsonl"]}}
GYM = "environment={type: nemo_gym, agents: {x: 'http://127.0.0.1:1', y: 'http://127.0.0.1:2'}}", "rollout.endpoint={}"


def recipe(algorithm, *overrides):
    return load_recipe(BASE, [f"algorithm={{type: {algorithm}}}", *overrides])


@pytest.mark.parametrize(
    ("algorithm", "overrides", "message"),
    [
        ("opd", (), "algorithm.teachers is required"),
        ("opd, teachers: []", (), "empty list"),
        ("opd, teachers: [a, b]", (), "all but one need datasets or agents"),
        ("opd, teachers: {name: a, datasets: [train.0]}", (), "data.train.1 has no teacher"),
        ("opd, teachers: {name: a, datasets: [maths]}", (), "names maths, but the recipe has train.0, train.1"),
        ("opd, teachers: [{name: a, agents: [x]}]", GYM, "agent y of data.train.0 has no teacher"),
        (
            "opd, teachers: [{name: a, agents: [x]}, {name: b, agents: [x, y]}]",
            GYM,
            "1.agents: x has a teacher already",
        ),
        ("opd, teachers: [{name: a, datasets: [train.0, train.1]}, b]", (), "teachers.1 has no effect"),
        ("opd, teachers: {name: a, projection: p}", (), "teachers.projection has no effect"),
        ("opd, teachers: [{name: a, wieght: 2}]", (), "did you mean algorithm.teachers.0.weight"),
        ("opd, teachers: a, reward_coef: 1", (), "needs rewards"),
        (
            "opd, teachers: a, advantage: {baseline: mean}",
            (),
            "baseline has no effect while algorithm.reward_coef is 0",
        ),
        ("opd, teachers: a, kl_coef: 1, kl: {applied_to: reward}", (), "needs an algorithm.reward_coef"),
        ("opd, teachers: a", ("checkpoint.keep_best=1", "data.validation=c"), "there is validation/teacher_gap"),
        ("distillation, teachers: a, loss: {clip_low: 0.1}", (), "clip_low has no effect"),
        ("distillation, teachers: a, divergence: {direction: forward, forward_weight: 1}", (), "unless the direction"),
        ("grpo", ("environment.type=none",), "needs rewards"),
        ("grpo, teachers: a", (), "belongs to another algorithm.type"),
        (
            "xtoken, teachers: [a, {name: b, projection: p}], combine: mean_logits",
            (),
            "needs teachers with the student's",
        ),
        ("xtoken, teachers: {name: a, datasets: [train.0]}", (), "every teacher sees every row"),
        ("xtoken, teachers: a, alignment: nemo", (), "without a projection"),
        ("xtoken, teachers: a, divergence: {vocab_top_k: 5}", (), "no effect with this method"),
    ],
)
def test_a_recipe_that_cannot_work_or_would_do_nothing(algorithm, overrides, message):
    with pytest.raises(InputError, match=message):
        recipe(algorithm, *overrides)


def test_an_agent_s_teacher_comes_before_its_dataset_s_and_that_before_the_default():
    routed = recipe("opd, teachers: [a, {name: b, datasets: [train.1]}, {name: c, agents: [x]}]", *GYM)
    assert [teachers_of(routed, x, agent) for x in ("train.0", "train.1") for agent in "xy"] == [[2], [0], [2], [1]]


def test_only_advantages_need_a_correction_when_sampling_runs_ahead():
    kinds = ("opd, teachers: a", "distillation, teachers: a")
    assert [recipe(x, "rollout.max_age=1").algorithm.loss.correction.type for x in kinds] == ["tis", "none"]


def test_teachers_share_the_devices_or_have_their_own_and_a_checkpoint_has_one_pool():
    teachers = "opd, teachers: [{name: a, agents: [x]}, {name: b, workers: 2, datasets: [train.1]}, a]"
    shared = plan_placement(recipe(teachers, *GYM), [Hardware(64, 8)])
    assert shared.shared and shared.teachers == {0: [*range(8)], 1: [0, 1]}
    apart = plan_placement(recipe(teachers, *GYM, "resources.colocate=false"), [Hardware(64, 8)])
    assert not apart.shared and (apart.trainers, apart.engines, apart.teachers) == (
        [0, 1],
        [2, 3],
        {0: [4, 5], 1: [6, 7]},
    )
    with pytest.raises(InputError, match=r"algorithm.teachers.1.workers \(2\) need 5 GPUs"):
        plan_placement(recipe(teachers, *GYM, "resources.colocate=false"), [Hardware(64, 4)])


def opened(school, kind, teachers, *overrides):
    return open_inputs(
        load_recipe(school[0], [f"algorithm={json.dumps({'type': kind, 'teachers': teachers})}", *overrides])
    )


@pytest.mark.parametrize(
    ("kind", "advice"),
    [
        ("distillation", "Type opd works"),
        ("off_policy_distillation", "Type xtoken works"),
        ("xtoken", "pawl projection build"),
    ],
)
def test_another_vocabulary_is_refused_where_the_same_is_needed(school, kind, advice):
    with pytest.raises(InputError, match=rf"algorithm.teachers: the vocabulary of .* tokens against 44.*{advice}"):
        opened(school, kind, school[1]["foreign"])


def test_other_errors_of_a_teacher_name_its_key(school, tmp_path):
    swapped = shutil.copytree(school[1]["copy"], tmp_path / "swapped")
    stored = json.loads((swapped / "tokenizer.json").read_text())
    stored["model"]["vocab"] |= {"a": 7, "b": 6}
    (swapped / "tokenizer.json").write_text(json.dumps(stored))
    short = save_model(tmp_path / "short", tiny_tokenizer(), max_position_embeddings=64)
    errors = {
        "id 6 is 'b' and not 'a'": str(swapped),
        r"teachers\.0\.name: .* is not a folder": str(tmp_path / "absent"),
        "context of 64 tokens: lower model.max_length": short,
        "chat template has no effect": {"name": school[1]["copy"], "chat_template": "none"},
    }
    for message, teacher in errors.items():
        with pytest.raises(InputError, match=message):
            opened(school, "distillation", [teacher])


def test_a_matrix_is_only_for_its_pair_and_is_in_the_lineage(school, tmp_path):
    student, teachers, matrix = school[0]["model"]["name"], school[1], str(tmp_path / "matrix")
    made = pipelines.build_projection(student, teachers["foreign"], matrix)
    with pytest.raises(InputError, match=r"the teacher .* has another tokenizer"):
        opened(school, "xtoken", {"name": teachers["copy"], "projection": matrix})
    before = describe_lineage(opened(school, "xtoken", teacher := {"name": teachers["foreign"], "projection": matrix}))
    assert before.hashes["projection matrix of teacher 0"] == made["sha256"]

    moved = teacher | {"name": str(shutil.copytree(teachers["foreign"], tmp_path / "moved")), "workers": 2}
    assert not differences(before, describe_lineage(opened(school, "xtoken", [moved], "algorithm.cache_gb=0")))
    pipelines.build_projection(student, teachers["foreign"], matrix, top_k=1)
    assert differences(before, describe_lineage(opened(school, "xtoken", teacher | {"weight": 2}))) == [
        "the projection matrix of teacher 0 differs",
        "algorithm.teachers.0.weight was 1.0 and is now 2.0",
    ]


def test_a_copy_of_a_checkpoint_gets_no_pool_of_its_own(school, tmp_path):
    copy = str(shutil.copytree(school[1]["copy"], tmp_path / "copy"))
    teachers = [
        {"name": school[1]["copy"], "datasets": ["train.0"]},
        {"name": school[1]["next"], "datasets": ["train.1"]},
        copy,
    ]
    layout = pipelines.check(school[0], f"algorithm={json.dumps({'type': 'opd', 'teachers': teachers})}")["layout"]
    assert [*layout] == ["trainer", "engine", "teacher0", "teacher1"]
    with pytest.raises(InputError, match=r"teachers\.2 has the weights of algorithm\.teachers\.0"):
        opened(school, "opd", teachers, "algorithm.teachers.2.workers=2")


def test_a_teacher_whose_logits_are_not_its_last_layer_s_cannot_teach_by_xtoken(school, tmp_path):
    with pytest.raises(InputError, match="cannot teach by xtoken, because it has conv layers"):
        opened(school, "xtoken", save_model(tmp_path, tiny_tokenizer(), family="lfm2"))


def test_a_run_stops_when_a_teacher_scores_nothing_and_not_for_a_flat_reward():
    line = {"train/updates": 1, "train/global_valid_toks": 9, "train/groups/mixed": 0, "train/teacher_coverage": 0.5}
    assert diagnose([line] * 30, HealthSettings(), 4) is None
    assert "untaught_steps" in diagnose([line | {"train/teacher_1/teacher_coverage": 0.0}] * 3, HealthSettings(), 4)


def test_eval_takes_new_rows_for_routed_teachers_and_leaves_ungraded_rows_out_of_accuracy(school):
    base, teachers = school
    routed = [{"name": teachers["copy"], "datasets": ["train.0", "validation.0"]}, teachers["next"]]
    reward = {"type": "python", "function": f"{teachers['copy']}/../reward.py:score"}
    mopd = base | {"algorithm": {"type": "opd", "teachers": routed}, "rollout": {"max_new_tokens": 2}}
    rows = base["data"]["validation"][0]
    assert (
        pipelines.evaluate(mopd | {"environment": reward}, model=teachers["copy"], data=rows)["validation/accuracy"]
        == 1
    )
    half = f"data.validation.0.environment={json.dumps(reward)}"
    assert pipelines.evaluate(mopd, half, model=teachers["copy"])["validation/accuracy"] == 1


def test_an_error_in_opening_a_teacher_names_a_key_that_exists(school, monkeypatch):
    for key, named in [
        ("model.name", "algorithm.teachers.name"),
        ("algorithm.teachers.chat_template_kwargs.a", "algorithm.teachers.chat_template_kwargs.a"),
        ("model.vision.processor.a", "algorithm.teachers: model.vision.processor.a"),
    ]:
        monkeypatch.setattr("pawl.components.distillation.inputs._open", Mock(side_effect=InputError("bad", key=key)))
        with pytest.raises(InputError, match=f"^{named}: bad$"):
            opened(school, "opd", school[1]["copy"])
