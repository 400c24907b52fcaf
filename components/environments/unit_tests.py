"""Reward 1 for code that passes all of its row's tests."""

import json
import re
import socket
import textwrap
import time
from collections.abc import Sequence
from dataclasses import asdict, replace

from pawl.components.data.messages import after_reasoning
from pawl.components.environments import bridge, harness
from pawl.components.environments.base import Attempt
from pawl.components.environments.code_rows import Case, UnitTests, read_tests
from pawl.components.environments.sandbox import Limits, Program, require_isolation, run_program
from pawl.components.recipe.grading import CODE_SPARE_SECONDS, CodeSettings
from pawl.components.records import Grade

_FENCED = re.compile(r"```([\w+#-]*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|```[ \t]*$|\Z)", re.DOTALL | re.MULTILINE)
_DEFINITION = re.compile(r"^\s*(?:async def|def|class) (\w+)", re.MULTILINE)
_MODULES = (bridge.__name__, harness.__name__)


class CodeEnvironment:
    batched = False

    def __init__(self, settings: CodeSettings) -> None:
        isolated = settings.isolation != "none"
        if isolated:
            require_isolation("set environment.isolation=none")
        self._limits = Limits(settings.time_limit, settings.memory_mb, settings.output_mb, isolated)
        self._seconds_per_case, self._seconds = settings.time_limit, settings.timeout - CODE_SPARE_SECONDS

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        return [self._grade(attempt) for attempt in attempts]

    def _grade(self, attempt: Attempt) -> Grade:
        tests = read_tests(attempt.row)
        if isinstance(tests, UnitTests):
            return self._run_tests(_solution(attempt.completion, tests), tests)
        return Grade(float(self._passes_cases(_blocks(attempt.completion)[-1], tests)))

    def _passes_cases(self, code: str, cases: Sequence[Case]) -> bool:
        """Stops before the grader would be killed, so that slowness is the solution's failure and not the grader's."""
        deadline = time.monotonic() + self._seconds
        for case in cases:
            seconds = min(self._seconds_per_case, deadline - time.monotonic())
            if seconds <= 0:
                return False
            outcome = run_program(code, replace(self._limits, seconds=seconds), case.stdin)
            if not outcome.succeeded or _words(outcome.stdout) != _words(case.stdout):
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
            outcome = judge.finish(beside=solution)
        if outcome.status == harness.BROKEN:
            return Grade(error=f"the row's tests cannot run: {outcome.stderr.strip().splitlines()[-1][:300]}")
        return Grade(float(outcome.status == harness.PASSED and not outcome.exceeded))


def _blocks(completion: str) -> list[str]:
    """The fenced blocks of Python after any reasoning, or else the whole text."""
    text = after_reasoning(completion)
    fenced = [(language.lower(), code) for language, code in _FENCED.findall(text) if code.strip()]
    marked = [code for language, code in fenced if language in ("python", "python3", "py")]
    return marked or [code for language, code in fenced if not language] or [text.partition("```")[0]]


def _solution(completion: str, tests: UnitTests) -> str:
    """The last block that defines something tested, as an example of its use often follows it."""
    blocks = _blocks(completion)
    defining = [code for code in blocks if set(_DEFINITION.findall(code)) & set(tests.entry_names or tests.names)]
    if not defining and tests.prelude:  # It carries on from a prompt that ends within the function.
        return tests.prelude.removesuffix("    pass\n") + blocks[-1]
    future, rest = _split_future(textwrap.dedent((defining or blocks)[-1]))
    return f"{future}{tests.prelude}\n{rest}"


def _split_future(code: str) -> tuple[str, str]:
    """Such an import is valid only at the top."""
    pattern = re.compile(r"^from __future__ import .*\n", re.MULTILINE)
    return "".join(pattern.findall(code)), pattern.sub("", code)


def _words(output: str) -> list[list[str]]:
    return [line.split() for line in output.strip().splitlines()]
