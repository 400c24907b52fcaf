"""A process for each episode, so that one that is slow, hangs or crashes costs no other anything."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from multiprocessing.connection import Connection
from typing import Any

from pawl.components.episodes.exchange import Assignment
from pawl.components.errors import InputError, PawlError
from pawl.components.lifeline import lifeline
from pawl.components.recipe.data_rules import episodic_environments
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.files import digest_of

_START_SECONDS = 600
_TRIES = 3  # A process may be killed from outside.


class EpisodeProcess:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._pid: int | None = None
        self._lifeline: list[Any] = []

    def adopt(self, pid: int) -> None:
        """Its first message. From then on it dies with this process, even if the nursery is killed at the same time."""
        self._pid, self._lifeline = pid, lifeline(pid)

    def send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # Its death shows when the connection is read.
            self.connection.send(message)

    def end(self) -> None:
        """With whatever it has started."""
        if self._pid is not None and not self.connection.closed:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, signal.SIGKILL)
        for end in (self.connection, *self._lifeline):
            end.close()


class Nursery:
    """Episodes are forked from one light process that has loaded the user's code, and they end when it is closed."""

    def __init__(self, recipe: Recipe) -> None:
        self._environments = episodic_environments(recipe)
        self.code_digest = self._start()

    def require_code(self, digest: str | None) -> None:
        if digest != self.code_digest:
            self.close()
            raise PawlError(
                "The environment's files were edited while in use. Run the same command to go on with them."
            )

    def begin(self, assignment: Assignment) -> EpisodeProcess:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
            except OSError:
                self.close()
                earlier, self.code_digest = self.code_digest, self._start()
                self.require_code(earlier)
                socket.send_fds(self._control, [b"."], [theirs.fileno()])
        process = EpisodeProcess(Connection(ours.detach()))
        process.send(assignment)
        return process

    def close(self) -> None:
        self._control.close()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _start(self, tries: int = _TRIES) -> str:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "pawl.components.episodes.nursery_process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=2,
                process_group=0,
                # A pool of threads does not survive a fork.
                env=os.environ
                | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "TOKENIZERS_PARALLELISM": "false"},
            )
        try:
            with Connection(os.dup(self._control.fileno())) as connection:
                connection.send(self._environments)
                reply = connection.recv() if connection.poll(_START_SECONDS) else "code: loading it does not end"
        except (EOFError, OSError):
            if tries > 1:
                self.close()
                return self._start(tries - 1)
            reply = "code: its process died while loading it"
        if isinstance(reply, str):
            self.close()
            raise InputError(f"environment {reply}")
        return digest_of(reply)
