"""Whose fault a failed grading is, and what the sample is then trained with."""

import socket
import subprocess
from dataclasses import replace
from urllib.error import HTTPError

import httpx
import numpy as np
import pytest
import torch

from pawl.components.algorithms.base import build_algorithm
from pawl.components.errors import PawlError
from pawl.components.metrics.summary import has_signal
from pawl.components.records import ADVANTAGES, Grade, Group, Prompt, Sample
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.failures import check_gradings, is_settled_otherwise, outcomes_of, settle_group
from pawl.components.rewards.functions.results import raised
from pawl.components.rewards.grader import Grader

BROKEN, DOWN, DECLINED = Grade(error="broken"), Grade(error="down", transient=True), Grade(applies=False)


def settled(grades, on_error="lowest", draw=0):
    ids = np.arange(2)
    samples = tuple(Sample(f"{draw}-{index}", draw, ids, ids > 0) for index in range(len(grades)))
    group = Group(Prompt(draw, 0, "", {}, (0,)), samples)
    notes = settle_group(group, [x if isinstance(x, Grade) else Grade(x) for x in grades], on_error)
    return replace(group, samples=tuple(x.annotated(notes[x.id]) for x in samples)), notes


def advantages(recipe, *groups):
    samples = [x for draw, grades in enumerate(groups) for x in settled(grades, draw=draw)[0].samples]
    notes = build_algorithm(recipe).estimator(samples, torch.device("cpu")).notes
    return [float(notes[sample.id].columns[ADVANTAGES][1]) for sample in samples]


@pytest.mark.parametrize(
    ("others", "reward"),
    [([1, 0], 0), ([0.5, 0.8], 0.5), ([-1, -3], -3), ([1, 1], 0), ([0, 0], 0), ([-2], -2), ([], 0)],
)
def test_a_sample_that_breaks_the_grader_gets_the_lowest_reward(others, reward):
    *_, broken, down, declined = settled([*others, BROKEN, DOWN, DECLINED])[0].samples
    assert (broken.grade.reward, broken.weight, down.weight, declined.weight) == (reward, 1, 0, 0)


@pytest.mark.parametrize(("on_error", "weights"), [("exclude", [1, 0, 0, 0]), ("zero", [1, 1, 1, 0])])
def test_the_other_rules_treat_both_kinds_of_fault_alike(on_error, weights):
    samples = settled([-1, BROKEN, DOWN, DECLINED], on_error)[0].samples
    assert [(x.grade.reward, x.weight) for x in samples] == list(zip([-1, 0, 0, 0], weights, strict=True))


def test_stored_grades_serve_the_other_rule_only_if_no_sample_broke_the_grader():
    for made, wanted in (("lowest", "exclude"), ("exclude", "lowest")):
        assert is_settled_otherwise(settled([1, BROKEN], made)[0], wanted)
        assert not is_settled_otherwise(settled([1, BROKEN], made)[0], made)
        assert not is_settled_otherwise(settled([1, DOWN], made)[0], wanted)


def test_it_is_pushed_down_in_a_tie_in_each_component_and_alone(recipe_with):
    assert advantages(recipe_with(), [1, 1, BROKEN])[2] < 0
    assert has_signal(settled([1, 1, BROKEN])[0], False) and not has_signal(settled([1, 1, DOWN])[0], False)
    parts = [
        Grade(0, {"right": 1, "size": -1}),
        Grade(-5, {"right": 0, "size": -5}),
        Grade(-7, {"right": 1, "size": -8}),
    ]
    *graded, broken = advantages(recipe_with("algorithm.type=gdpo"), [*parts, BROKEN])
    assert broken < min(graded)
    plain = recipe_with("algorithm.advantage={baseline: none, scale: none}")
    assert advantages(plain, [-4], [-1], [BROKEN]) == [-4, -1, -4]


@pytest.mark.parametrize("grades", [[BROKEN, BROKEN], [BROKEN, DECLINED], [DECLINED, DECLINED]])
def test_a_step_without_any_grade_stops_the_run(recipe_with, grades):
    group, notes = settled(grades)
    with pytest.raises(PawlError, match=r"gradings failed|None for every sample"):
        check_gradings(recipe_with(), outcomes_of([group], notes))


def status_error(status):
    request = httpx.Request("POST", "http://localhost")
    return httpx.HTTPStatusError("", request=request, response=httpx.Response(status, request=request))


def wrapped(cause):
    error = RuntimeError("the judge failed")
    error.__cause__ = cause
    return error


def test_a_function_that_compares_a_groups_samples_still_gets_them_together(recipe_with, tmp_path):
    (tmp_path / "own.py").write_text(
        "def f(completions, **kw): return [int(x) / len(completions) for x in completions]"
    )
    row = {"n": 1}
    with Grader(recipe_with(f"environment.function={tmp_path}/own.py:f")) as grader:
        grades = grader.grade([Attempt("", text, row) for text in ("4", "x", "2")])
    assert [(grade.reward, grade.is_graded) for grade in grades] == [(2, True), (0, False), (1, True)]


def test_only_a_services_fault_is_passing():
    with pytest.raises(TimeoutError) as silence:
        near, far = socket.socketpair()
        with near, far, near.makefile("rb") as stream:
            near.settimeout(0.01)
            stream.read(1)
    transient = [ConnectionRefusedError(), httpx.ReadTimeout(""), status_error(429), status_error(503), silence.value]
    transient += [
        wrapped(httpx.ConnectError("")),
        type("RateLimitError", (Exception,), {})(),
        HTTPError("", 502, "", {}, None),
    ]
    own = [ValueError("429 rate limit"), status_error(400), HTTPError("", 413, "", {}, None), TimeoutError()]
    own += [BrokenPipeError(), subprocess.TimeoutExpired("", 1), RecursionError()]
    assert [raised(x, "rewards").transient for x in transient + own] == [True] * len(transient) + [False] * len(own)


def test_a_failure_stays_with_the_sample_that_causes_it_every_time(recipe_with, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "value-1234567890abc")
    lines = [
        "import os, time",
        "seen = set()",
        "def one(text):",
        "    if text == 'flaky' and text not in seen: seen.add(text); raise OSError()",
        "    if text == 'key': raise ValueError('x' * 480 + ' ' + os.environ['MY_API_KEY'])",
        "    return [os.environ['MY_API_KEY']] if text == 'shown' else 1",
        "def f(completions, **kwargs): return [one(text) for text in completions]",
    ]
    (tmp_path / "own.py").write_text("\n".join(lines))
    rows = {"n": 1}, {"n": 2}
    with Grader(recipe_with(f"environment.function={tmp_path}/own.py:f")) as grader:
        texts = ["flaky", "fine", "fine", "key", "shown"]
        grades = grader.grade([Attempt("", text, rows[index > 1]) for index, text in enumerate(texts)])
    assert [grade.reward for grade in grades] == [1, 1, 1, 0, 0]
    assert all("***" in grade.error and "value-" not in grade.error for grade in grades[3:])
