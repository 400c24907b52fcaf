"""The Prefect server, Ray and the fork server, which a process starts for its first run and keeps for its later ones.

They end with the process, however it ends. Each run checks them first, and replaces those that have died or that were
started in surroundings which have changed since.
"""

import atexit
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pawl.components.core.home import pawl_home
from pawl.infra.driver.fork_server import ForkServer, can_be_copied, fork_server
from pawl.infra.process.environment import prepare_environment, runs_here
from pawl.infra.services.local_server import LocalServer
from pawl.infra.services.prefect_server import external_prefect_api, local_prefect

if TYPE_CHECKING:
    from pawl.infra.cluster.local_ray import LocalRay


class Services:
    """What one process keeps running. `prefect` is None if the user has a Prefect server."""

    def __init__(self) -> None:
        self.prefect: LocalServer | None = None
        self._home: Path | None = None
        self._fork_server: ForkServer | None = None
        self._ray: LocalRay | None = None
        self._folder: tuple[Path, int] | None = None  # The working folder of Ray's processes, and its inode.
        self._variables: dict[str, str] | None = None  # The environment as the last run left it. None during a run.
        self._for_prefect, self._for_workers = ExitStack(), ExitStack()

    @contextmanager
    def in_use(self, starts_fork_server: bool) -> Iterator[None]:
        makes_copy = starts_fork_server and can_be_copied()
        self._keep_prefect()  # It takes longest to start, so it starts first and comes up while the input is checked.
        if not runs_here():  # The open connection may be another run's, whose workers must be left alone.
            yield
            return
        if self._would_start_stale_workers():
            self._end_workers()
        self._variables = None
        try:
            if makes_copy:  # It must be made before the check, which starts threads and runs the user's code.
                self._fork_server = self._for_workers.enter_context(fork_server(is_copy=True))
            yield
        finally:
            self._variables = dict(os.environ)

    def connected_to_ray(self) -> AbstractContextManager[None]:
        """Return a connection to the Ray that the user has opened or named, or else to this process's own."""
        if runs_here() and not self._ray:  # A fresh interpreter does its imports while Ray and Prefect start.
            self._fork_server = self._fork_server or self._for_workers.enter_context(fork_server())
        from pawl.infra.cluster.local_ray import LocalRay
        from pawl.infra.cluster.ray_cluster import ray_cluster, ray_connection

        if not runs_here():
            return ray_cluster()
        if not self._ray:
            name = self._fork_server.name if self._fork_server else None
            self._ray = self._for_workers.enter_context(closing(LocalRay(name)))
            self._folder = Path.cwd(), Path.cwd().stat().st_ino
        return ray_connection(self._ray)

    def end(self) -> None:
        with ExitStack() as stack:
            stack.callback(self._end_prefect)
            self._end_workers()

    def _keep_prefect(self) -> None:
        if self.prefect and (self._home != pawl_home() or not self.prefect.is_kept_running()):
            self._end_prefect()
        if external_prefect_api():
            self._end_prefect()
        elif not self.prefect:
            self.prefect, self._home = self._for_prefect.enter_context(local_prefect()), pawl_home()

    def _would_start_stale_workers(self) -> bool:
        """Return whether workers would differ from those of new services. Libraries read variables as they load."""
        if self._variables not in (None, dict(os.environ)):
            return True
        if self._folder and not (self._folder[0].is_dir() and self._folder[0].stat().st_ino == self._folder[1]):
            return True
        return self._fork_server is not None and not self._fork_server.is_usable()

    def _end_prefect(self) -> None:
        self.prefect = self._home = None
        self._for_prefect.close()

    def _end_workers(self) -> None:
        self._fork_server = self._ray = self._folder = None
        self._for_workers.close()


_BY_PROCESS: dict[int, Services] = {}  # A forked child must neither use nor end its parent's.


@contextmanager
def kept_services(starts_fork_server: bool = True) -> Iterator[Services]:
    """Yield this process's services, which stay up after the block.

    A command that checks the input of several runs enters this first, so that the services start meanwhile.
    """
    prepare_environment()
    services = _BY_PROCESS.setdefault(os.getpid(), Services())
    with services.in_use(starts_fork_server):
        yield services


@atexit.register
def end_services() -> None:
    """Stop this process's services. A later run starts them again."""
    if services := _BY_PROCESS.pop(os.getpid(), None):
        services.end()
