"""Runs Python that a model wrote: under limits and, with bubblewrap, without network or the user's files."""

import contextlib
import importlib.util
import marshal
import math
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import wait
from pathlib import Path
from types import CodeType
from typing import IO, Literal

from pawl.components.errors import InputError, PawlError
from pawl.components.sandbox import start
from pawl.components.sandbox.system_calls import MACHINES, seccomp_filter

MAX_THREADS = 64
_MB = 2**20
_SCRATCH_MB = 64
_START_SECONDS = 30
_POLL_SECONDS = 0.1
_LIBRARIES = ("/lib", "/lib64", "/usr/lib", "/usr/lib64", "/usr/local/lib", "/etc/ld.so.cache")
_VARIABLES = {
    "PYTHONHASHSEED": "0",  # So that a solution gets the same grade each time.
    "PYTHONUTF8": "1",
    "OMP_NUM_THREADS": "1",  # Each thread of numpy and of malloc reserves address space, which is what is limited.
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_ARENA_MAX": "1",
}


class SandboxError(PawlError):
    """The sandbox could not be started, which says nothing about the program."""


@dataclass(frozen=True)
class Limits:
    seconds: float | None = 10.0  # None for a program that serves requests, whose owner keeps the time.
    memory_mb: int = 1024
    output_mb: int = 16  # Of each stream, and of each file.
    isolated: bool = True


@dataclass(frozen=True)
class ProcessResult:
    status: int
    stdout: str
    stderr: str
    exceeded: Literal["time", "output", "threads"] | None  # Too much memory is a `MemoryError` in the program.

    @property
    def succeeded(self) -> bool:
        return self.status == 0 and self.exceeded is None


class Program(contextlib.ExitStack):
    """A program that runs from its creation until it is closed. If isolated, it dies with the thread that made it."""

    def __init__(
        self, source: str, limits: Limits, stdin: str = "", modules: Sequence[str] = (), descriptors: Sequence[int] = ()
    ) -> None:
        """The program can import the named `modules` of Pawl, which are loaded in order, and inherits `descriptors`."""
        super().__init__()
        self._limits = limits
        try:
            self._start(source, stdin, modules, descriptors)
        except BaseException as error:
            self.close()
            if isinstance(error, OSError):
                raise SandboxError(f"the sandbox did not start: {error}") from None
            raise
        self._started = time.monotonic()

    def finish(self, beside: "Program | None" = None) -> ProcessResult:
        """Wait until the program ends or passes a limit. The threads of the program `beside` count towards it."""
        pids = [program._process.pid for program in (self, beside) if program]
        exceeded: Literal["time", "output", "threads"] | None = None
        deadline = self._started + (self._limits.seconds or math.inf)
        while not exceeded and not self._has_ended(min(_POLL_SECONDS, max(deadline - time.monotonic(), 0))):
            if time.monotonic() >= deadline:
                exceeded = "time"
            elif sum(map(_threads_under, pids)) > MAX_THREADS:  # The kernel's own limit does not bind root.
                exceeded = "threads"
        self._kill()
        if any(os.fstat(file.fileno()).st_size >= self._limits.output_mb * _MB for file in self._outputs):
            exceeded = "output"
        stdout, stderr = map(self._read, self._outputs)
        return ProcessResult(self._process.returncode, stdout, stderr, exceeded)

    def _start(self, source: str, stdin: str, modules: Sequence[str], descriptors: Sequence[int]) -> None:
        limits, keep = self._limits, self.enter_context
        code = [(name, _compiled(name)) for name in modules]
        job = keep(_file_of(marshal.dumps((_resource_limits(limits), _packages(), code, source))))
        self._outputs = keep(_file_of(b"")), keep(_file_of(b""))
        ready, signal_ready = (keep(os.fdopen(end, mode)) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True))
        passed = [job.fileno(), signal_ready.fileno()]
        command = [_interpreter(), "-S", "-P", "-B", "-c", _source_of(start.__name__), *map(str, passed)]
        if limits.isolated:
            passed.append(keep(_file_of(seccomp_filter(platform.machine()))).fileno())
            command, folder = [*_bubblewrap(passed[-1]), *command], "/"
        else:
            folder = keep(tempfile.TemporaryDirectory(prefix="pawl-code-", ignore_cleanup_errors=True))
        self._process = subprocess.Popen(
            command,
            stdin=keep(_file_of(stdin.encode(errors="replace"))),
            stdout=self._outputs[0],  # Files, so that the kernel limits their size and nothing has to drain them.
            stderr=self._outputs[1],
            pass_fds=[*passed, *descriptors],
            cwd=folder,
            env=_VARIABLES | {"HOME": "/tmp" if limits.isolated else folder},
            start_new_session=True,
        )
        self.callback(self._kill)
        signal_ready.close()
        if not wait([ready.fileno()], _START_SECONDS) or not ready.read(1):
            self._kill()
            reason = self._read(self._outputs[1]).strip()[-300:] or f"status {self._process.returncode}"
            raise SandboxError(f"the sandbox did not start: {reason}")

    def _has_ended(self, seconds: float) -> bool:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        return self._process.returncode is not None

    def _kill(self) -> None:
        # Without isolation, a program's children may outlive it. A group's id is not reused while it has members.
        if self._process.returncode is None or not self._limits.isolated:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def _read(self, file: IO[bytes]) -> str:
        file.seek(0)
        return file.read(self._limits.output_mb * _MB).decode(errors="replace")


def run_program(source: str, limits: Limits, stdin: str = "", modules: Sequence[str] = ()) -> ProcessResult:
    with Program(source, limits, stdin, modules) as program:
        return program.finish()


@cache
def isolation_error() -> str | None:
    """Return why bubblewrap cannot be used here, or None if it can."""
    if sys.platform != "linux" or platform.machine() not in MACHINES:
        return "it needs Linux on x86-64 or 64-bit ARM"
    try:
        result = run_program("import ctypes, decimal", Limits(seconds=_START_SECONDS))
    except SandboxError as error:
        return str(error)
    return None if result.succeeded else f"Python does not work in it: {result.stderr.strip()[-300:]}"


def require_isolation(opt_in: str) -> None:
    if reason := isolation_error():
        raise InputError(
            f"what a model writes is run only inside bubblewrap, which does not work here ({reason}). Install version"
            " 0.8 or later (apt install bubblewrap) and allow user namespaces. To run it with full access to your"
            f" files and network instead, {opt_in}."
        )


def _bubblewrap(filter_descriptor: int) -> list[str]:
    program = shutil.which("bwrap")
    if program is None:
        raise SandboxError("bwrap is not on PATH")
    command = [program, "--unshare-all", "--unshare-user", "--uid", "65534", "--gid", "65534", "--cap-drop", "ALL"]
    command += ["--die-with-parent", "--hostname", "sandbox", "--seccomp", str(filter_descriptor)]
    command += ["--size", str(_SCRATCH_MB * _MB), "--tmpfs", "/tmp", "--chdir", "/tmp"]
    # Not all of /usr or of Python's prefix, since projects live in folders such as /usr/src/app.
    python_libraries = {str(Path(_interpreter()).parents[1] / name) for name in ("lib", sys.platlibdir)}
    for path in dict.fromkeys([*_LIBRARIES, *sorted(python_libraries), _interpreter(), *_packages()]):
        command += ["--ro-bind-try", path, path]
    return [*command, "--remount-ro", "/", "--"]


def _resource_limits(limits: Limits) -> dict[str, int]:
    sizes = {"RLIMIT_AS": limits.memory_mb * _MB, "RLIMIT_FSIZE": limits.output_mb * _MB}
    # Ends a busy program even if whoever was to kill it has died.
    processor = {"RLIMIT_CPU": math.ceil(limits.seconds) + 1} if limits.seconds else {}
    return sizes | processor | {"RLIMIT_CORE": 0, "RLIMIT_NOFILE": 64}


@cache
def _interpreter() -> str:
    """Return the Python outside any virtual environment, since that often lies in the user's project."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def _packages() -> list[str]:
    """Return the folders of installed packages. Editable installs are the user's own files, and are left out."""
    return [path for path in dict.fromkeys(sys.path) if Path(path).name in ("site-packages", "dist-packages")]


@cache
def _source_of(module: str) -> str:
    spec = importlib.util.find_spec(module)
    assert spec and spec.origin
    return Path(spec.origin).read_text(encoding="utf-8")


@cache
def _compiled(module: str) -> CodeType:
    return compile(_source_of(module), module, "exec")


def _file_of(content: bytes) -> IO[bytes]:
    file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)
    file.write(content)
    file.seek(0)
    return file


def _threads_under(pid: int) -> int:
    import psutil  # Most programs end before this is needed.

    total = 0
    with contextlib.suppress(psutil.Error):
        process = psutil.Process(pid)
        for member in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += member.num_threads()
    return total
