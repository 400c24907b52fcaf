"""A process that imports torch and transformers once, and then forks each worker of a local Ray.

The workers share the memory of those modules. The server is a copy of the driver where that is safe, which saves a
second import, and otherwise a fresh interpreter.
"""

import contextlib
import fcntl
import gc
import marshal
import os
import runpy
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

import psutil

from pawl.components.core.lifeline import lifeline
from pawl.infra.process import garbage
from pawl.infra.process.entry_points import EntryPoint
from pawl.infra.process.environment import quieten_imports
from pawl.infra.process.fork_client import STREAMS, is_same_user


def can_be_copied() -> bool:
    """Return whether this process can safely fork. A child would lack its threads, including torch's and Ray's."""
    return sys.platform == "linux" and threading.active_count() == 1 and {"torch", "ray"}.isdisjoint(sys.modules)


@dataclass(frozen=True)
class ForkServer:
    name: str  # For `LocalRay`.
    process: psutil.Process
    own_code: dict[Path, int | None]  # When each of the user's modules that it has imported was last changed.

    def is_usable(self) -> bool:
        """Return whether the server is alive, and would give a worker no module that has been edited since."""
        try:
            is_alive = self.process.is_running() and self.process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False
        return is_alive and all(_changed_at(file) == time for file, time in self.own_code.items())


@contextmanager
def fork_server(is_copy: bool = False) -> Iterator[ForkServer | None]:
    """Start the server. Yield None with a GPU, as CUDA does not survive a fork, and on other systems than Linux.

    `is_copy` is the answer of `can_be_copied`, from before Pawl started any thread of its own.
    """
    if is_copy:
        with ExitStack() as stack:
            if gc.isenabled():
                gc.disable()
                stack.callback(gc.enable)
            _import_for_all()
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        yield None
        return
    with ExitStack() as stack:
        if is_copy:
            gc.freeze()  # A collection would write to every object, and so copy the pages that the processes share.
            stack.callback(gc.unfreeze)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("")  # The kernel chooses a name.
            listener.listen()
            name = listener.getsockname()[1:].decode()
            server = psutil.Process(_fork(lambda: _serve(listener)) if is_copy else _spawn(listener))
        stack.callback(_end, server)
        for end in lifeline(server.pid):
            stack.enter_context(end)
        yield ForkServer(name, server, _own_code() if is_copy else {})


def _spawn(listener: socket.socket) -> int:
    """Start the server in a fresh interpreter, with the listener as its standard input, and return its pid."""
    given = [(os.POSIX_SPAWN_DUP2, listener.fileno(), 0)]
    return os.posix_spawn(sys.executable, EntryPoint.FORK_SERVER.command(), os.environ, file_actions=given, setpgroup=0)


def _end(server: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        server.kill()
        server.wait()


def _own_code() -> dict[Path, int | None]:
    files = (getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values()))
    return {Path(x): _changed_at(Path(x)) for x in files if x and not x.startswith((sys.prefix, sys.base_prefix))}


def _changed_at(file: Path) -> int | None:
    try:
        return file.stat().st_mtime_ns
    except OSError:
        return None


def _import_for_all() -> None:
    """Import what the driver needs anyway, to check the input and to refer to the workers' methods."""
    import transformers.activations  # noqa: F401
    from transformers import AutoConfig, AutoTokenizer  # noqa: F401

    import pawl.infra.workers.engine
    import pawl.infra.workers.grader  # noqa: F401

    assert "ray" not in sys.modules  # Ray reads its settings on import, and a worker's differ from the driver's.


def _import_for_models() -> None:
    """Import what only the workers need. The server does this while the driver checks the input."""
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping

    import pawl.components.engines.native.builtin
    import pawl.components.trainers.torch_building  # noqa: F401

    get_checkpoint_conversion_mapping("llama")  # The first call compiles a thousand patterns, for all families.


def _fork(function: Callable[[], object]) -> int:
    """Call `function` in a child process and return its pid. Ctrl-C does not reach the child's new process group."""
    sys.stdout.flush()
    sys.stderr.flush()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It warns of harmless BLAS threads.
        child = os.fork()
    if child:
        with contextlib.suppress(OSError):
            os.setpgid(child, child)
        return child
    status = 1
    try:
        os.setpgid(0, 0)
        function()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)  # The child must not run the driver's context managers and exit handlers.


def _serve(listener: socket.socket) -> NoReturn:
    _detach_from_driver(keep=listener.fileno())
    gc.disable()
    _import_for_models()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Workers that exit then leave no zombies.
    while True:
        connection, _ = listener.accept()
        with connection:
            if is_same_user(connection):
                _fork(lambda: _become_worker(listener, connection))  # noqa: B023 (called at once)


def _detach_from_driver(keep: int) -> None:
    """Reset the inherited state, and let go of the driver's files so that its locks end when it does.

    The descriptors are redirected instead of closed, because inherited file objects may still close them later.
    """
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    garbage.collect_as_usual()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    nothing = os.open(os.devnull, os.O_RDWR)
    for descriptor in {int(path.name) for path in Path("/proc/self/fd").iterdir()} - {keep, nothing, *STREAMS}:
        os.dup2(nothing, descriptor, inheritable=False)


def _become_worker(listener: socket.socket, connection: socket.socket) -> None:
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for theirs, ours in zip(socket.recv_fds(connection, 1, len(STREAMS))[1], STREAMS, strict=True):
        os.dup2(theirs, ours)
        os.close(theirs)
    with connection.makefile("rb") as request:
        sys.argv, variables = marshal.load(request)
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update({name: value for name, value in variables.items() if os.environ.get(name) != value})
    # The client sends nothing more, so the next event on the connection is its death.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    connection.sendall(b".")
    gc.enable()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    gc.disable()
    quieten_imports()
    _import_for_all()
    _serve(socket.socket(fileno=os.dup(0)))
