"""The process that runs a local server until SIGTERM or until it has no users. Its arguments are FOLDER COMMAND..."""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

from pawl.components.core import locks

CHANGE_LOCK = "change.lock"  # Held while a process joins, leaves, starts or stops the server.
USERS_LOCK = "users.lock"  # Shared by the processes that use the server.
RUNNING_LOCK = "running.lock"  # Held by the supervisor.
_STOP_SECONDS = 20
_PR_SET_PDEATHSIG = 1


def _die_with_parent() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def supervise(folder: Path, command: list[str]) -> None:
    stop_requested = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop_requested.set())
    server = subprocess.Popen(command, process_group=0, preexec_fn=_die_with_parent)
    try:
        while not stop_requested.wait(1) and server.poll() is None:
            change = locks.try_lock(folder / CHANGE_LOCK)
            if change is not None:
                if not locks.is_locked(folder / USERS_LOCK):
                    return  # The lock stays held, so that nobody joins a server that is stopping.
                change.close()
    finally:
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(server.pid, signal.SIGTERM)
            server.wait(_STOP_SECONDS)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)


if __name__ == "__main__":
    supervise(Path(sys.argv[1]), sys.argv[2:])
