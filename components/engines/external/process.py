"""Starts and calls the processes of vLLM or SGLang, and turns their failures into Pawl's errors."""

import contextlib
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from pawl.components.core.child_process import ChildProcess
from pawl.components.engines.spec import CHILD_PACKAGE
from pawl.components.errors import InputError, OutOfMemoryError, PawlError, WorkerLostError

_START_SECONDS = 3600  # Loading a large model and compiling its kernels show no progress.
_CLOSE_SECONDS = 5
_LOG_TAIL_BYTES = 2000
_ERROR_LINE = re.compile(r"\b\w+(?:Error|Exception): .*")


class EngineProcess:
    """An engine that runs `module` from the folder `child`. It prints to a log, which is kept if the engine fails."""

    def __init__(self, name: str, python: Path, module: str, variables: dict[str, str], timeout: float) -> None:
        self._name, self.timeout, self._is_ready = name, timeout, False
        self._unreported: PawlError | None = None
        self.scratch = Path(tempfile.mkdtemp(prefix="pawl-"))
        (self.scratch / "code").mkdir()
        (self.scratch / "code" / CHILD_PACKAGE).symlink_to(Path(__file__).with_name("child"))
        variables = variables | {"PYTHONPATH": str(self.scratch / "code"), "TMPDIR": str(self.scratch)}
        with tempfile.NamedTemporaryFile(prefix=f"pawl-{name}-", suffix=".log", delete=False) as log:
            self._process = ChildProcess(f"{CHILD_PACKAGE}.{module}", python, variables, log.file)
        self.log, self.pid = Path(log.name), self._process.pid

    def start(self, arguments: dict[str, Any]) -> None:
        self._exchange(arguments, max(self.timeout, _START_SECONDS))
        self._is_ready, self._start_log_bytes = True, self.log.stat().st_size

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the engine's driver. Use only built-in types, which both environments can unpickle."""
        return self._exchange((method, arguments), self.timeout)

    def take_gpu_peak(self) -> int:
        """Return the peak GPU memory of any rank since the last call, in bytes, or 0 if the engine has failed.

        The next `call` raises that failure, so that it interrupts this replica's work and not the measurement of all.
        """
        try:
            return self.call("take_gpu_peak")
        except PawlError as error:
            self._unreported = error
            return 0

    def close(self) -> None:
        if not self._process.connection.closed:
            with contextlib.suppress(OSError):  # An engine that is asked to close removes its shared memory.
                self._process.call(("close", ()), _CLOSE_SECONDS)
            self.log.unlink(missing_ok=True)
        self._kill()

    def _exchange(self, message: Any, seconds: float) -> Any:
        if self._process.connection.closed:
            raise self._unreported or WorkerLostError(f"{self._name} has ended.")
        try:
            outcome, result = self._process.call(message, seconds)
        except TimeoutError as error:
            raise self._failure(WorkerLostError, f"{error} (rollout.engine.timeout)") from None
        except ChildProcessError:
            # Only the recent part of the log counts, since a start prints errors about optional packages.
            recent = self.log.read_bytes()[self._start_log_bytes if self._is_ready else -_LOG_TAIL_BYTES :]
            errors = _ERROR_LINE.findall(recent.decode(errors="replace"))
            if errors and not self._is_ready:  # SGLang kills all its processes when one of them fails.
                raise self._failure(PawlError, f"did not start: {errors[-1]}") from None
            raise self._failure(WorkerLostError, f"died: {errors[-1]}" if errors else "died") from None
        except BaseException:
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
        self._process.close()
        shutil.rmtree(self.scratch, ignore_errors=True)
