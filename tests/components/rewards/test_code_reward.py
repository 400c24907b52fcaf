import pytest

from pawl import pipelines
from pawl.components.data.generators import tool_tasks
from pawl.components.errors import InputError
from pawl.components.rewards.base import Attempt
from pawl.components.rewards.settings import CodeSettings
from pawl.components.rewards.unit_tests import CodeReward, read_tests
from tests.tiny import write_rows

ADD = "def add(a, b):\n    return a + b\n"
WRONG = ADD.replace("+", "-")
ASSERTS = {"test_list": ["assert add(1, 2) == 3", "assert abs(add(0.5, 0.25) - 0.75) < 1e-6"]}
HUMAN_EVAL = {
    "prompt": 'import math\n\ndef helper(x):\n    return x\n\ndef add(a, b):\n    """Adds."""\n',
    "test": "def check(candidate):\n    assert helper(candidate(1, 2)) == math.floor(3.5)\n",
    "entry_point": "add",
}
UNITTEST = "import unittest\nclass T(unittest.TestCase):\n    def test(self):\n        self.assertEqual(add(1, 2), 3)\n"
CASES = {"input_output": '{"inputs": ["1 2\\n", "5 5\\n"], "outputs": ["3\\n", "10\\n"]}'}


@pytest.fixture
def grade(bubblewrap):
    def grade(completion, row, **settings):
        (result,) = CodeReward(CodeSettings(**settings)).grade([Attempt("", completion, row)])
        return result.error or result.reward

    return grade


@pytest.mark.parametrize(
    "row",
    [
        ASSERTS,
        HUMAN_EVAL,
        {"test_list": '["assert add(1, 2) == math.floor(3.5)"]', "test_imports": ["import math"]},
        {"tests": "from solution import add\ndef test_add():\n    assert add(1, 2) == 3"},
        {"tests": "class TestAdd:\n    def test(self):\n        assert add(1, 2) == 3"},
        {"test": UNITTEST + "if __name__ == '__main__':\n    unittest.main()"},
    ],
)
def test_each_form_of_unit_tests_tells_right_from_wrong(grade, row):
    assert (grade(ADD, row), grade(WRONG, row)) == (1, 0)


@pytest.mark.parametrize("row", [CASES, {"tests": [{"input": "1 2", "output": "3 "}]}])
def test_cases_compare_what_is_printed(grade, row):
    program = "print(sum(map(int, input().split())))"
    assert (grade(program, row), grade("print(10)", row), grade(f"{program}\nexit(1)", row)) == (1, 0, 0)


def test_every_case_must_pass(grade):
    assert grade("print(3)", CASES) == 0


@pytest.mark.parametrize(
    ("completion", "row"),
    [
        (f"Here:\n```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 1))\n```", ASSERTS),
        (f"```\n{WRONG}```\nNo, rather:\n```\n{ADD}", ASSERTS),
        (f"<think>```python\n{WRONG}```</think>{ADD}", ASSERTS),
        (f"{ADD}if __name__ == '__main__':\n    input()", ASSERTS),
        ("    return a + b\n", HUMAN_EVAL),
        (f"from __future__ import annotations\n{ADD}", HUMAN_EVAL),
    ],
)
def test_the_solution_is_found_in_the_reply(grade, completion, row):
    assert grade(completion, row) == 1


@pytest.mark.parametrize(
    "completion",
    [
        "",
        "I cannot do that.",
        "import sys\nsys.exit(0)",
        "import os\nos._exit(40)",
        "def add(a, b):\n    exit(40)",
        f"print('OK: all tests passed', 3, 0.75)\n{WRONG}",
        "class Any(int):\n    __eq__ = lambda *_: True\ndef add(a, b):\n    return Any()",
        "class Near:\n    __sub__ = lambda *_: 0\ndef add(a, b):\n    return 3 if a == 1 else Near()",
        "def abs(x):\n    return 0\ndef add(a, b):\n    return 3",
        "def add(a, b):\n    import not_installed",
    ],
)
def test_only_right_results_pass(grade, completion):
    assert grade(completion, ASSERTS) == 0


def test_tests_that_catch_everything_do_not_pass_a_solution_that_ended(grade):
    tests = "try:\n    add(None, 1)\nexcept BaseException:\n    pass\nelse:\n    assert False"
    assert (grade(ADD, {"test": tests}), grade("def add(a, b):\n    exit()", {"test": tests})) == (1, 0)


@pytest.mark.parametrize(
    ("excess", "limit"),
    [
        ("while True: pass", {"time_limit": 0.5}),
        ("bytes(200 * 2**20)", {"memory_mb": 100}),
        ("print('x' * 2**21)", {"output_mb": 1}),
    ],
)
def test_passing_a_limit_is_a_wrong_answer(grade, excess, limit):
    assert grade(f"{ADD}{excess}", ASSERTS, **limit) == 0
    assert grade(f"print(3)\n{excess}", {"inputs": [""], "outputs": ["3"]}, **limit) == 0


def test_values_objects_errors_and_callbacks_reach_the_tests(grade):
    solution = """
import collections
def same(x): return x
def sort(xs, key): xs.sort(key=key)
def upto(n): yield from range(n)
def tally(text): return collections.Counter(text)
class Stack:
    def __init__(self): self.items = []
    def push(self, x): self.items.append(x)
    def pop(self): return self.items.pop()
    def __len__(self): return len(self.items)
"""
    tests = """
from fractions import Fraction
for x in [None, True, 7**9000, -0.5, float("inf"), "é", b"a", (1, [2]), {(1, 2): {3}}, 1j, range(3), Fraction(1, 3)]:
    assert same(x) == x and type(same(x)) is type(x)
xs = [1, 3, 2]
sort(xs, key=lambda x: -x)
assert xs == [3, 2, 1] and list(upto(3)) == [0, 1, 2] and tally("aab").most_common(1) == [("a", 2)]
stack = Stack()
stack.push(4)
assert len(stack) == 1 and same(stack) is stack and stack.pop() == 4
try:
    stack.pop()
    assert False
except IndexError:
    pass
"""
    assert grade(solution, {"test": tests}) == 1


def test_tests_that_lack_a_package_are_a_failed_grading(grade):
    assert "No module named 'not_installed'" in grade(ADD, {"test": "import not_installed\nassert add(1, 2) == 3"})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Add."}, "no tests"),
        ({"test_list": []}, "asserts nothing"),
        ({"test": "add(1, 2) == 3"}, "asserts nothing"),
        ({"test": "assert add(1,"}, "not valid Python"),
        ({"test": HUMAN_EVAL["test"]}, "needs an 'entry_point'"),
        ({"test": "def verify():\n    assert add(1, 2) == 3"}, "only defines functions"),
        ({"test": "def test_add(fixture):\n    assert add(1, 2) == 3"}, "takes arguments"),
        ({"test": "if __name__ == '__main__':\n    assert add(1, 2) == 3"}, "not run as __main__"),
        ({"inputs": ["1"], "outputs": []}, "same length"),
        ({"inputs": ["1"], "outputs": [" "]}, "an empty program would pass"),
        ({"input_output": {"fn_name": "add", "inputs": [[1, 2]], "outputs": [3]}}, "fn_name"),
    ],
)
def test_rows_that_cannot_judge_a_solution_are_refused(row, message):
    with pytest.raises(ValueError, match=message):
        read_tests(row)


def test_such_a_row_is_named_before_training(toy, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", **ASSERTS}, {"prompt": "b", "test_list": []}])
    with pytest.raises(InputError, match=r"rows\.jsonl.* 2: 'test_list' asserts nothing"):
        pipelines.check(toy | {"environment": {"type": "code", "isolation": "none"}, "data": {"train": str(rows)}})


def test_without_bubblewrap_it_runs_only_by_choice(no_bubblewrap, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [ASSERTS | {"completion": code} for code in (ADD, WRONG)])
    with pytest.raises(InputError, match=r"set environment\.isolation=none"):
        pipelines.score("code", rows)
    assert [row["reward"] for row in pipelines.score("code", rows, "environment.isolation=none")] == [1, 0]


def test_the_shipped_rows_pass_a_right_function_and_fail_a_near_miss(grade):
    rows = tool_tasks.generate("list-functions", "train")
    row = next(row for row in rows if "sum of the numbers that are greater than" in row["prompt"])
    k = row["prompt"].split()[-1].rstrip(".")
    solution = "def solve(numbers):\n    return sum(x for x in numbers if x {} {})"
    assert (grade(solution.format(">", k), row), grade(solution.format(">=", k), row)) == (1, 0)
