"""An engine's processes: starting them, calling the first, and making sure that all of them end."""

import contextlib
import os
import pickle
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from pawl.components.engines.external.arguments import CHILD_PACKAGE
from pawl.components.errors import InputError, OutOfMemoryError, PawlError, WorkerLostError
from pawl.components.lifeline import lifeline

_START_SECONDS = 3600  # Loading a large model and compiling its kernels show no progress.
_CLOSE_SECONDS = 5
_LAST_WORDS_BYTES = 2000
_ERROR_LINE = re.compile(r"\b\w+(?:Error|Exception): .*")


class EngineProcess:
    """`module` is in the folder `child`. What the processes print goes to a log, which is kept if they fail."""

    def __init__(self, name: str, python: Path, module: str, variables: dict[str, str], timeout: float) -> None:
        self._name, self.timeout, self._is_ready = name, timeout, False
        self._scratch = Path(tempfile.mkdtemp(prefix="pawl-"))
        (self._scratch / "code").mkdir()
        (self._scratch / "code" / CHILD_PACKAGE).symlink_to(Path(__file__).with_name("child"))
        variables = variables | {"PYTHONPATH": str(self._scratch / "code"), "TMPDIR": str(self._scratch)}
        ours, theirs = socket.socketpair()
        with theirs, tempfile.NamedTemporaryFile(prefix=f"pawl-{name}-", suffix=".log", delete=False) as log:
            self.log = Path(log.name)
            self._process = subprocess.Popen(
                [python, "-P", "-m", f"{CHILD_PACKAGE}.{module}", str(theirs.fileno())],
                env=variables,
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        self._lifeline = lifeline(self.pid)
        # A stopped child takes no more than the socket's buffer, and sending would then block for ever.
        for option in (socket.SO_SNDTIMEO, socket.SO_RCVTIMEO):
            ours.setsockopt(socket.SOL_SOCKET, option, struct.pack("ll", int(timeout) + 1, 0))
        self._connection = Connection(ours.detach())

    @property
    def pid(self) -> int:
        return self._process.pid

    def start(self, arguments: dict[str, Any]) -> None:
        self._exchange(arguments, max(self.timeout, _START_SECONDS))
        self._is_ready, self._start_log_bytes = True, self.log.stat().st_size

    def call(self, method: str, *arguments: Any) -> Any:
        """Arguments and results are of Python's own types, which both sides can unpickle."""
        return self._exchange((method, arguments), self.timeout)

    def close(self) -> None:
        if not self._connection.closed:
            with contextlib.suppress(OSError, EOFError):  # Asked, it removes its segments of shared memory.
                self._connection.send(("close", ()))
                self._connection.poll(_CLOSE_SECONDS)
            self._kill()
            self.log.unlink(missing_ok=True)

    def _exchange(self, message: Any, seconds: float) -> Any:
        if self._connection.closed:
            raise WorkerLostError(f"{self._name} has ended.")
        try:
            self._connection.send_bytes(pickle.dumps(message, protocol=5))
            if not self._connection.poll(seconds):
                raise BlockingIOError
            outcome, result = self._connection.recv()
        except BlockingIOError:
            raise self._failure(
                WorkerLostError, f"made no progress for {seconds:g} s (rollout.engine.timeout)"
            ) from None
        except (EOFError, OSError):
            # Not all of it, as a start prints errors about optional packages.
            recent = self.log.read_bytes()[self._start_log_bytes if self._is_ready else -_LAST_WORDS_BYTES :]
            errors = _ERROR_LINE.findall(recent.decode(errors="replace"))
            if errors and not self._is_ready:  # SGLang kills all its processes when one of them fails.
                raise self._failure(PawlError, f"did not start: {errors[-1]}") from None
            raise self._failure(WorkerLostError, f"died: {errors[-1]}" if errors else "died") from None
        except BaseException:  # Interrupted, so the next reply would be to this call.
            self._kill()
            raise
        if outcome == "done":
            return result
        if not self._is_ready:
            raise self._failure(InputError if outcome == "refused" else PawlError, f"did not start: {result}")
        raise self._failure(PawlError if outcome == "refused" else WorkerLostError, f"failed: {result}")

    def _failure(self, kind: type[PawlError], what: str) -> PawlError:
        self._kill()
        if "out of memory" in what.lower():
            kind = OutOfMemoryError
        return kind(f"{self._name} {what.rstrip('.')[:1500]}. Its log is {self.log}")

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.wait()
        self._connection.close()
        for end in self._lifeline:
            end.close()
        shutil.rmtree(self._scratch, ignore_errors=True)
