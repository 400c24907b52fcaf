"""The `reasoning-gym` package as a source of rows, and as their grader."""

import importlib.util
import json
import re
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from importlib.metadata import version
from typing import Any

from pawl.components.config.section import is_json
from pawl.components.core.files import digest_of
from pawl.components.errors import InputError, RowError
from pawl.components.records import Grade, Row
from pawl.components.rewards.base import Attempt, RewardFunction
from pawl.components.rewards.settings import ReasoningGymSettings
from pawl.components.rows.columns import nested
from pawl.components.sandbox.program import Limits, Program, SandboxError, require_isolation, run_program
from pawl.components.secrets import masked

NAME = "reasoning-gym"
SIZES = {"train": 2048, "validation": 128}
_HELD_OUT_SEEDS = 2**30  # Row i is made from seed + i, so the two splits need seeds that are far apart.
_WORKER = "pawl.components.rewards.reasoning_worker"
_MEMORY_MB = 4096
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


def package_version() -> str:
    if importlib.util.find_spec("reasoning_gym") is None:
        raise InputError(f"the package {NAME} is missing", hint="Install it with: pip install 'pawl-rl[reasoning-gym]'")
    return version(NAME)


def generate(task: str | None, split: str, options: Mapping[str, Any]) -> list[bytes]:
    """Return each row's JSON. Rows are made in a process with a fixed hash seed, on which some tasks depend."""
    package_version()
    task_options = dict(options)
    size, seed = task_options.pop("size", SIZES[split]), task_options.pop("seed", 0)
    if type(size) is not int or type(seed) is not int or size < 1 or seed < 0:
        raise InputError(f"{NAME}: options.size must be a whole number from 1 up, and options.seed from 0 up")
    if not is_json(task_options):
        raise InputError(f"{NAME}: its options may hold only JSON values")
    job = [task, task_options, size, seed + _HELD_OUT_SEEDS if split == "validation" else seed]
    limits = Limits(seconds=None, memory_mb=16 * _MEMORY_MB, output_mb=_MEMORY_MB, isolated=False)
    result = run_program(f"from {_WORKER} import write_rows\nwrite_rows()", limits, json.dumps(job), [_WORKER])
    if not result.succeeded:
        raise InputError(f"{NAME}: {_last_line(result.stderr)}")
    return result.stdout.encode().splitlines()


def read_task_name(row: Row) -> str:
    task = nested(row, "metadata.source_dataset")
    if not isinstance(task, str) or "answer" not in row:
        raise RowError(f'a row of {NAME} needs an "answer", and its task as "source_dataset" in its "metadata"')
    return task


class ReasoningGymReward(RewardFunction):
    """The scorers of reasoning-gym. Several of them pass the answer to `eval`, so they run in the sandbox."""

    def __init__(self, settings: ReasoningGymSettings) -> None:
        self.code_digest = digest_of(package_version())
        if settings.isolation != "none":
            require_isolation("set environment.isolation=none")
        self._settings = settings
        self._start()

    def grade_one(self, attempt: Attempt) -> Grade:
        text = attempt.answer_part
        request = [read_task_name(attempt.row), attempt.row, (_TAGGED.findall(text) or [text])[-1].strip()]
        try:
            self._socket.sendall(json.dumps(request).encode() + b"\n")
            reply = json.loads(self._replies.readline(10_000))
        except (OSError, ValueError):
            self._running.close()
            self._start()
            return Grade(error=f"the scorer of {NAME} died")
        if isinstance(reply, float) and 0 <= reply <= 1:
            return Grade(reply)
        return Grade(error=f"the scorer of {NAME} gave {masked(str(reply)):.300}")

    def _start(self) -> None:
        self._running = ExitStack()
        self._socket, theirs = socket.socketpair()
        self._running.enter_context(self._socket)
        self._replies = self._running.enter_context(self._socket.makefile("rb"))
        with theirs:
            source = f"from {_WORKER} import score_answers\nscore_answers({theirs.fileno()}, {self._settings.timeout})"
            limits = Limits(seconds=None, memory_mb=_MEMORY_MB, isolated=self._settings.isolation != "none")
            program = self._running.enter_context(Program(source, limits, "", [_WORKER], [theirs.fileno()]))
        if not self._replies.readline():
            raise SandboxError(f"{NAME} does not load: {_last_line(program.finish().stderr)}")


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2] or "its process died"
