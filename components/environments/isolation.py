"""An environment in a child process, so that a hang or a crash costs one grading and nothing else."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection

from pawl.components.environments.base import Attempt
from pawl.components.environments.user_function import timed_out
from pawl.components.errors import InputError, PawlError
from pawl.components.recipe.grading import GraderSettings
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Grade

EDITED = "The reward's files were edited while in use. Run the same command to go on with them."
_START_SECONDS = 600
_BATCH_SIZE = 64
_TRIES = 3  # A process may be killed from outside. One that dies every time is killed by its input.
_BATCH_GRACE_SECONDS = 1  # Lets an async function time its own calls out one by one first.


class IsolatedEnvironment:
    """Not for several threads at once. Time spent starting the process does not count against a deadline."""

    def __init__(self, recipe: Recipe, settings: GraderSettings) -> None:
        self._recipe, self.settings = recipe, settings
        self.code_digest = self._start()

    def __enter__(self) -> "IsolatedEnvironment":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def grade(self, attempts: Sequence[Attempt]) -> list[Grade]:
        """Exactly one grade for each attempt, in order, whatever the environment does."""
        size = _BATCH_SIZE if self._batched else 1
        calls = (attempts[start : start + size] for start in range(0, len(attempts), size))
        return [grade for call in calls for grade in self._call(call)]

    def close(self) -> None:
        self._connection.close()
        if self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)  # With whatever the environment started.
            self._process.wait()

    def _call(self, attempts: Sequence[Attempt]) -> list[Grade]:
        timeout = self.settings.timeout
        for _ in range(_TRIES):
            if self._connection.closed or self._connection.poll():  # Between calls, anything to read means it died.
                self.close()
                if self._start() != self.code_digest:
                    self.close()
                    raise PawlError(EDITED)
            try:
                self._connection.send(attempts)
                if self._connection.poll(timeout + _BATCH_GRACE_SECONDS * self._batched):
                    return self._connection.recv()
                self.close()
                return [timed_out(timeout)] * len(attempts)
            except (EOFError, OSError):
                self.close()
        return [Grade(error=f"the grader process died with status {self._process.returncode}")] * len(attempts)

    def _start(self, tries: int = _TRIES) -> str | None:
        """Returns a hash of the user's code or reward model, if the environment has one."""
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pawl.components.environments.grader_process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,  # What a reward function prints must not end up among results on standard output.
                process_group=0,
            )
        self._connection = Connection(ours.detach())
        try:
            self._connection.send((self._recipe, self.settings))
            reply = self._connection.recv() if self._connection.poll(_START_SECONDS) else "loading it does not end"
        except (EOFError, OSError):
            if tries > 1:
                self.close()
                return self._start(tries - 1)
            reply = "its process died while loading it"
        if isinstance(reply, str):
            self.close()
            name = getattr(self.settings, "function", None) or getattr(self.settings, "model", self.settings.type)
            raise InputError(f"environment {name}: {reply}")
        self._batched: bool = reply["batched"]
        return reply["code_digest"]
