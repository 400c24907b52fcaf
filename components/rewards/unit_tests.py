"""The code reward, which is 1 for a solution that passes all of its row's tests, and the reader of those tests."""

import ast
import json
import re
import socket
import textwrap
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any

from pawl.components.errors import RowError
from pawl.components.records import Grade, Row
from pawl.components.rewards.base import Attempt, RewardFunction
from pawl.components.rewards.settings import CODE_SPARE_SECONDS, CodeSettings
from pawl.components.rows.columns import optional
from pawl.components.rows.tool_calls import from_json_text
from pawl.components.sandbox import bridge, harness
from pawl.components.sandbox.program import Limits, Program, require_isolation, run_program

_TESTS = ("test_list", "test", "tests", "test_cases", "input_output")
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_FENCED = re.compile(r"```([\w+#-]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_DEFINITION = re.compile(r"^\s*(?:async def|def|class) (\w+)", re.MULTILINE)
_FUTURE_IMPORT = re.compile(r"^from __future__ import .*\n", re.MULTILINE)  # It must stay above the prelude.
_MODULES = (bridge.__name__, harness.__name__)


@dataclass(frozen=True)
class UnitTests:
    """Test code that calls a solution's functions."""

    code: str
    prelude: str  # A prompt that is itself code. It runs before the solution, and before the tests.
    names: list[str]  # Every name that the tests might take from the solution.
    entry_names: list[str]  # The names that come from the solution even if Python or the prelude defines them too.


@dataclass(frozen=True)
class Case:
    stdin: str
    stdout: str


def read_tests(row: Row) -> UnitTests | list[Case]:
    """Read a row's tests, in any of the shapes of the usual code datasets."""
    if optional(row, ("inputs",)) is not None and optional(row, ("outputs",)) is not None:
        return _cases("inputs", {name: from_json_text(optional(row, (name,)), name) for name in ("inputs", "outputs")})
    key = next((key for key in _TESTS if optional(row, (key,)) is not None), None)
    if key is None:
        raise RowError(f"no tests: it needs one of {', '.join(_TESTS)}. The row has: {', '.join(row)[:300]}")
    value = optional(row, (key,))
    if isinstance(value, str) and (key == "input_output" or value.lstrip().startswith(("[", "{"))):
        value = from_json_text(value, key)
    if isinstance(value, dict) or (isinstance(value, list) and any(isinstance(item, dict) for item in value)):
        return _cases(key, value)
    return _unit_tests(row, key, _lines(value, key))


def _cases(key: str, value: Any) -> list[Case]:
    if isinstance(value, list):
        pairs = [(x.get("input"), x.get("output")) if isinstance(x, dict) else (None, None) for x in value]
    elif value.get("fn_name"):
        raise RowError(f"{key!r} has an fn_name; write calls of a function as asserts in a test_list")
    else:
        inputs, outputs = value.get("inputs", value.get("input")), value.get("outputs", value.get("output"))
        if not isinstance(inputs, list) or not isinstance(outputs, list) or len(inputs) != len(outputs):
            raise RowError(f'{key!r} needs "inputs" and "outputs" that are lists of the same length')
        pairs = list(zip(inputs, outputs, strict=True))
    cases = [Case(*(_lines(x, f"{key}: a case's input and output") for x in pair)) for pair in pairs]
    if not any(case.stdout.strip() for case in cases):
        raise RowError(f"{key!r} expects no output, so an empty program would pass")
    return cases


def _unit_tests(row: Row, key: str, tests: str) -> UnitTests:
    setup = [_lines(optional(row, (name,)) or "", name) for name in ("test_imports", "test_setup_code")]
    code, entry = "\n".join([*setup, tests]), optional(row, ("entry_point",))
    tree = _parsed(code, key)
    if entry is not None and not (isinstance(entry, str) and re.fullmatch(r"[^\W\d]\w*(\(\))?(\.\w+)?", entry)):
        raise RowError(f"'entry_point' must be the name of a function, not {entry!r:.60}")
    names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    if "check" not in names and any(isinstance(x, ast.FunctionDef) and x.name == "check" for x in tree.body):
        if not entry:
            raise RowError(f"{key!r} defines check() and never calls it; the row needs an 'entry_point'")
        code += f"\ncheck({entry})"
        tree = _parsed(code, key)
    _require_checks(tree, key)
    used = (x.id if isinstance(x, ast.Name) else getattr(x, "attr", getattr(x, "name", None)) for x in ast.walk(tree))
    # MBPP names no entry point, but its reference solution shows that one task's function is called `sum`.
    reference = "" if entry else optional(row, ("code",))
    defined = re.findall(r"^def (\w+)", reference, re.MULTILINE) if isinstance(reference, str) else []
    entry_names = [re.split(r"\W", entry)[0]] if entry else defined
    return UnitTests(code, _prelude(row) if entry else "", sorted({x for x in used if x}), entry_names)


def _require_checks(tree: ast.Module, key: str) -> None:
    """Refuse tests that cannot fail or are never run, since they would reward anything."""
    nodes = list(ast.walk(tree))
    attributes = [node.attr for node in nodes if isinstance(node, ast.Attribute)]
    is_checking = any(name.startswith(("assert", "raises")) for name in attributes)
    if not is_checking and not any(isinstance(node, ast.Assert | ast.Raise) for node in nodes):
        raise RowError(f"{key!r} asserts nothing")
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    unused = [node for node in tree.body if isinstance(node, _FUNCTIONS) and node.name not in used]
    for node in unused:
        if node.name.startswith("test") and (node.args.args or isinstance(node, ast.AsyncFunctionDef)):
            raise RowError(f"{key!r}: {node.name} is async or takes arguments, and nothing calls it")
    helpers = [node for node in unused if not node.name.startswith("test")]
    if all(node in helpers or isinstance(node, ast.Import | ast.ImportFrom) for node in tree.body):
        raise RowError(f"{key!r} only defines functions; call them, or begin their names with test")
    for statement in tree.body:
        is_guard = isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
        if is_guard and not re.search(r"\b(def test|class Test|TestCase\b)", ast.unparse(tree)):
            raise RowError(f"{key!r} is not run as __main__, so its tests must not depend on that")


def _prelude(row: Row) -> str:
    prompt = optional(row, ("prompt",))
    if not isinstance(prompt, str) or not re.search(r"^(def|class|import|from) ", prompt, re.MULTILINE):
        return ""
    for completed in (prompt, f"{prompt.rstrip()}\n    pass\n"):  # It may end on a bare signature.
        with suppress(RowError):
            _parsed(completed, "prompt")
            return completed
    return ""


def _parsed(code: str, key: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # Datasets are full of invalid escapes.
            return ast.parse(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise RowError(f"{key!r} is not valid Python: {error}") from None


def _lines(value: Any, key: str) -> str:
    if isinstance(value, list) and all(isinstance(line, str) for line in value):
        return "\n".join(value)
    if not isinstance(value, str):
        raise RowError(f"{key!r} must be text or a list of lines, not {value!r:.60}")
    return value


class CodeReward(RewardFunction):
    def __init__(self, settings: CodeSettings) -> None:
        isolated = settings.isolation != "none"
        if isolated:
            require_isolation("set environment.isolation=none")
        self._limits = Limits(settings.time_limit, settings.memory_mb, settings.output_mb, isolated)
        self._seconds_per_case, self._seconds = settings.time_limit, settings.timeout - CODE_SPARE_SECONDS

    def grade_one(self, attempt: Attempt) -> Grade:
        tests = read_tests(attempt.row)
        if isinstance(tests, UnitTests):
            return self._run_tests(_solution(attempt.answer_part, tests), tests)
        return Grade(float(self._passes_cases(_blocks(attempt.answer_part)[-1], tests)))

    def _passes_cases(self, code: str, cases: Sequence[Case]) -> bool:
        """Run the input and output cases. Stop before the grader's timeout, so slowness scores 0 and is no error."""
        deadline = time.monotonic() + self._seconds
        for case in cases:
            seconds = min(self._seconds_per_case, deadline - time.monotonic())
            if seconds <= 0:
                return False
            result = run_program(code, replace(self._limits, seconds=seconds), case.stdin)
            if not result.succeeded or _words(result.stdout) != _words(case.stdout):
                return False
        return True

    def _run_tests(self, code: str, tests: UnitTests) -> Grade:
        def start(function: str, stdin: str, end: socket.socket) -> Program:
            with end:  # Our copy must close, so that each side notices the other's end.
                source = f"from {harness.__name__} import {function}\n{function}({end.fileno()})"
                return Program(source, self._limits, stdin, _MODULES, [end.fileno()])

        one, other = socket.socketpair()
        with (
            one,
            other,
            start("run_tests", json.dumps(asdict(tests)), one) as judge,
            start("offer_solution", code, other) as solution,
        ):
            result = judge.finish(beside=solution)
        if result.status == harness.BROKEN:
            return Grade(error=f"the row's tests cannot run: {result.stderr.strip().splitlines()[-1][:300]}")
        return Grade(float(result.status == harness.PASSED and not result.exceeded))


def _blocks(text: str) -> list[str]:
    """Return the fenced blocks of Python, or else the whole text."""
    fenced = [(language.lower(), code) for language, code in _FENCED.findall(text) if code.strip()]
    marked = [code for language, code in fenced if language in ("python", "python3", "py")]
    return marked or [code for language, code in fenced if not language] or [text.partition("```")[0]]


def _solution(answer: str, tests: UnitTests) -> str:
    """Return the last block that defines something tested. The very last is often only an example of its use."""
    blocks = _blocks(answer)
    defining = [code for code in blocks if set(_DEFINITION.findall(code)) & set(tests.entry_names or tests.names)]
    if not defining and tests.prelude:  # The answer continues a prompt that ends inside the function.
        return tests.prelude.removesuffix("    pass\n") + blocks[-1]
    code = textwrap.dedent((defining or blocks)[-1])
    return f"{''.join(_FUTURE_IMPORT.findall(code))}{tests.prelude}\n{_FUTURE_IMPORT.sub('', code)}"


def _words(output: str) -> list[list[str]]:
    return [line.split() for line in output.strip().splitlines()]
