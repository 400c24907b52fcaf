"""The child side of `IsolatedEnvironment`: load the environment, then grade until the parent goes away."""

import contextlib
import math
import os
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection

from pawl.components.data.columns import Columns
from pawl.components.environments.base import Environment, Ungraded
from pawl.components.environments.reasoning_tasks import ReasoningEnvironment
from pawl.components.environments.unit_tests import CodeEnvironment
from pawl.components.environments.user_function import FunctionEnvironment
from pawl.components.recipe.grading import (
    CodeSettings,
    GraderSettings,
    JudgeSettings,
    PythonSettings,
    ReasoningGymSettings,
    ScorerSettings,
    UngradedSettings,
)
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Grade
from pawl.components.storage.files import digest_of
from pawl.components.user_code import described

_ORPHAN_GRACE_SECONDS = 5


def build_environment(recipe: Recipe, settings: GraderSettings) -> tuple[Environment, str | None]:
    """The environment, and a hash of the user's code or reward model if it has one."""
    if isinstance(settings, PythonSettings):
        function = FunctionEnvironment(settings.function, settings.timeout)
        return function, function.code_digest
    if isinstance(settings, UngradedSettings):
        return Ungraded(), None
    if isinstance(settings, CodeSettings):
        return CodeEnvironment(settings), None
    if isinstance(settings, ReasoningGymSettings):
        tasks = ReasoningEnvironment(settings)
        return tasks, digest_of(tasks.version)
    if isinstance(settings, JudgeSettings):
        from pawl.components.environments.judge import JudgeEnvironment  # Only this one needs httpx.

        return JudgeEnvironment(settings), None
    sources = recipe.data.sources()
    if isinstance(settings, ScorerSettings):
        from pawl.components.environments.scorer import ScorerEnvironment  # Only this one needs torch.

        scorer = ScorerEnvironment(settings, sources, may_use_gpu=recipe.resources.gpus_per_node != 0)
        return scorer, scorer.code_digest
    from pawl.components.environments.maths import MathEnvironment  # Importing sympy takes a second.

    return MathEnvironment({place: Columns.of(source) for place, source in sources.items()}), None


def serve(connection: Connection) -> None:
    recipe, settings = connection.recv()
    try:
        environment, code_digest = build_environment(recipe, settings)
    except Exception as error:
        connection.send(described(error, "rewards"))
        return
    connection.send({"batched": environment.batched, "code_digest": code_digest})
    while True:
        attempts = connection.recv()
        # If the parent is killed while a grading holds the interpreter lock, the kernel ends this process.
        signal.alarm(math.ceil(settings.timeout) + _ORPHAN_GRACE_SECONDS)
        try:
            grades = environment.grade(attempts)
        except (Exception, SystemExit) as error:
            grades = [Grade(error=described(error, "rewards"))] * len(attempts)
        signal.alarm(0)
        sys.stdout.flush()
        connection.send(grades)


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)
    os.killpg(0, signal.SIGKILL)  # The group is this process and whatever the environment started.


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError):
        serve(Connection(int(sys.argv[1])))
    os.killpg(0, signal.SIGKILL)
