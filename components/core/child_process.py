"""Starts a Python module in a child process, calls it with a deadline, and kills it with everything that it started.

Messages are pickled, so the child must be trusted. Code that a model wrote runs in `sandbox/`, which never unpickles.
"""

import contextlib
import os
import pickle
import signal
import socket
import struct
import subprocess
import sys
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from pawl.components.core.callables import WithCallables, sources_in
from pawl.components.core.lifeline import lifeline
from pawl.components.errors import InputError

# These are named in a table, which a test imports, because the parent must not import what its children need.
CHILD_MODULES = {
    "grader": "pawl.components.rewards.grader_process",
    "episodes": "pawl.components.episodes.fork_server_process",
}
TRIES = 3  # A process may be killed from outside. One that dies every time is killed by its input.
_LOAD_SECONDS = 600


class ChildProcess(subprocess.Popen[bytes]):
    """`python -m module` in a new process group, which is killed on `close` or when this process dies.

    The child's only argument is the descriptor of its socket. What it prints goes to `output`, by default standard
    error, so that it does not end up among results on standard output.
    """

    def __init__(
        self,
        module: str,
        python: str | Path = sys.executable,
        env: Mapping[str, str] | None = None,
        output: IO[bytes] | int = 2,
    ) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            super().__init__(
                [python, "-P", "-m", module, str(theirs.fileno())],
                env=env,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self.connection, self._lifeline = Connection(os.dup(self.socket.fileno())), lifeline(self.pid)

    def call(self, message: object, seconds: float) -> Any:
        """Send a message and return the reply.

        Raises `TimeoutError` if no reply comes in time and `ChildProcessError` if the child has died. Any failure,
        even an interrupt, closes the child, since its late reply would be taken for the next call's.
        """
        try:
            # A stopped child takes no more than the socket's buffer, and sending would then block for ever.
            for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
                self.socket.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(seconds) + 1, 0))
            self.connection.send_bytes(pickle.dumps(message, protocol=5))
            if not self.connection.poll(seconds):
                raise TimeoutError
            return self.connection.recv()
        except BaseException as error:
            self.close()
            if isinstance(error, TimeoutError | BlockingIOError):
                raise TimeoutError(f"made no progress for {seconds:g} s") from None
            if isinstance(error, EOFError | OSError):
                raise ChildProcessError(f"died with status {self.returncode}") from None
            raise

    def close(self) -> None:
        if self.returncode is None:  # Otherwise its id may have been reused, and the lifeline kills what is left.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        self.wait()
        self.socket.close()
        self.connection.close()
        for end in self._lifeline:
            end.close()


def load_in_child(module: str, request: object, env: Mapping[str, str] | None = None) -> tuple[ChildProcess, Any]:
    """Start a child that loads the user's code, and return it with its reply to `request`.

    Raises `InputError` if the child hangs, dies on every try, or replies with text, which says what is wrong.
    """
    for _ in range(TRIES):
        child = ChildProcess(module, env=env)
        try:
            reply = child.call(WithCallables(request, sources_in(request)), _LOAD_SECONDS)
        except TimeoutError:
            raise InputError(f"loading the code did not end within {_LOAD_SECONDS} s") from None
        except ChildProcessError:
            continue
        if isinstance(reply, str):
            child.close()
            raise InputError(reply)
        return child, reply
    raise InputError("the process died while loading the code")
