"""The contract of an environment, as seen through its process."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from pawl.components.errors import InputError, PawlError
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.grader import Grader

REWARDS = """
import asyncio, os, sys, time

def plain(prompt, completion, row):
    if completion == "hang":
        10 ** 10 ** 10  # Holds the interpreter lock, so only a kill ends it.
    if completion == "crash":
        os._exit(3)
    if completion == "exit":
        sys.exit()
    print("chatter")
    odd = {"nan": float("nan"), "none": None, "text": "1", "parts": {"a": 1, "b": 0.5}}
    return odd[completion] if completion in odd else float(int(completion) == row["answer"])

async def concurrent(prompt, completion, row):
    await asyncio.sleep(60 if completion == "hang" else 0.2)
    return int(completion) == row["answer"]

def lists(prompts, completions, rows):
    return [int(text) == row["answer"] for text, row in zip(completions, rows) if text != "lose"]

def two_arguments(first, second):
    return 1
"""


@pytest.fixture
def grader(recipe_with, tmp_path):
    (tmp_path / "math.py").write_text(REWARDS)  # A name that must not shadow the standard module.

    def build(name, seconds=30):
        function = "environment={type: math}" if name == "math" else f"environment.function={tmp_path}/math.py:{name}"
        return Grader(recipe_with(function, f"environment.timeout={seconds}"))

    return build


def attempts(*completions):
    return [Attempt("q", completion, {"answer": 7}) for completion in completions]


@pytest.mark.parametrize("name", ["math", "plain", "concurrent", "lists"])
def test_each_attempt_gets_its_own_grade_from_any_thread(grader, name):
    numbers = [number % 9 for number in range(70)]
    with grader(name) as running, ThreadPoolExecutor(1) as thread:
        grades = thread.submit(running.grade, attempts(*map(str, numbers))).result()
        assert running.grade([]) == []
    assert [(grade.reward, grade.error) for grade in grades] == [(float(number == 7), None) for number in numbers]


@pytest.mark.parametrize(
    ("name", "poison"), [("math", r"\boxed{9^{9^{9^9}}}"), ("plain", "hang"), ("concurrent", "hang")]
)
def test_a_hang_is_a_time_out_that_costs_one_grading_and_no_process(grader, name, poison):
    before = set(psutil.Process().children())
    with grader(name, seconds=2) as running:
        grades = running.grade(attempts("7", poison, "7", "8"))
    assert [(grade.reward, grade.timed_out) for grade in grades] == [(1, False), (0, True), (1, False), (0, False)]
    assert set(psutil.Process().children()) <= before


def test_failures_are_errors_and_not_wrong_answers(grader):
    with grader("plain") as running:
        *failed, parts, right = running.grade(attempts("crash", "exit", "word", "nan", "none", "text", "parts", "7"))
    signs = ["status 3", "SystemExit", "math.py, line 13", "returned nan", "returned None", "returned '1'"]
    for grade, sign in zip(failed, signs, strict=True):
        assert sign in grade.error
        assert (grade.reward, grade.timed_out) == (0, False)
    assert (parts.reward, parts.components, right.reward) == (1.5, {"a": 1, "b": 0.5}, 1)


def test_a_batch_of_the_wrong_length_is_not_misaligned(grader):
    with grader("lists") as running:
        lost, right = running.grade(attempts("lose", "7"))
    assert "0 rewards for 1" in lost.error and (right.reward, right.error) == (1, None)


def test_a_process_that_is_killed_once_while_grading_costs_nothing(recipe_with, tmp_path):
    lines = ["import os", "def score(p, c, row):", f"    if os.path.exists({str(tmp_path / 'doom')!r}):"]
    lines += [f"        os.remove({str(tmp_path / 'doom')!r})", "        os.kill(os.getpid(), 9)", "    return 1"]
    (tmp_path / "once.py").write_text("\n".join(lines))
    (tmp_path / "doom").touch()
    with Grader(recipe_with(f"environment.function={tmp_path}/once.py:score")) as running:
        assert running.grade(attempts("7"))[0].reward == 1
    assert not (tmp_path / "doom").exists()


def test_the_hash_of_a_reward_covers_the_modules_beside_it(recipe_with, tmp_path):
    (tmp_path / "own.py").write_text("import decimal, helper\ndef score(p, c, row):\n    return helper.VALUE\n")
    digests = set()
    for value in ("1", "22", "1"):
        (tmp_path / "helper.py").write_text(f"VALUE = {value}")
        with Grader(recipe_with(f"environment.function={tmp_path}/own.py:score")) as running:
            digests.add(running.code_digest)
    assert len(digests) == 2


def test_a_process_that_died_while_idle_costs_nothing(grader):
    with grader("plain") as running:
        (environment,) = running._running
        environment._process.kill()
        environment._process.wait()
        assert running.grade(attempts("7"))[0].reward == 1


@pytest.mark.parametrize(("name", "message"), [("absent", "no function absent"), ("two_arguments", "must take")])
def test_an_unusable_function_is_refused_at_the_start(grader, name, message):
    with pytest.raises(InputError, match=message):
        grader(name)


def test_a_restart_does_not_silently_pick_up_edited_code(grader, tmp_path):
    with grader("plain") as running, pytest.raises(PawlError, match="edited"):
        (tmp_path / "math.py").write_text(REWARDS + "# Edited.")
        running.grade(attempts("crash", "7"))


def test_the_function_may_be_in_a_package(recipe_with, tmp_path, monkeypatch):
    (tmp_path / "rewards").mkdir()
    (tmp_path / "rewards/__init__.py").write_text(REWARDS)
    monkeypatch.chdir(tmp_path)
    with Grader(recipe_with("environment.function=rewards:plain")) as running:
        assert running.grade(attempts("7"))[0].reward == 1
