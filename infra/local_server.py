"""A server on loopback that runs for as long as any Pawl process uses it.

Users hold a shared lock. The last to leave stops the server, and if all are killed its supervisor does.
"""

import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from pawl.components.errors import PawlError
from pawl.components.storage import files, locks
from pawl.infra.supervisor import CHANGE_LOCK, RUNNING_LOCK, USERS_LOCK

LOOPBACK = "127.0.0.1"
_START_SECONDS = 300


@dataclass(frozen=True)
class Launch:
    command: list[str]
    environment: dict[str, str]


class LocalServer:
    """Entering starts the server, or joins the one that is running, without waiting for it to answer."""

    def __init__(self, name: str, folder: Path, usual_port: int, health_path: str, launch: Callable[[int], Launch]):
        self._name = name
        self._folder = folder
        self._usual_port = usual_port
        self._health_path = health_path
        self._launch = launch
        self._supervisor: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "LocalServer":
        self._folder.mkdir(parents=True, exist_ok=True)
        with locks.lock(self._folder / CHANGE_LOCK):
            self._membership = locks.lock(self._folder / USERS_LOCK, shared=True)
            self._start_if_absent()
            self.url = f"http://{LOOPBACK}:{self._record()['port']}"
        return self

    def __exit__(self, *_: object) -> None:
        with locks.lock(self._folder / CHANGE_LOCK):
            self._membership.close()
            if not locks.is_locked(self._folder / USERS_LOCK) and locks.is_locked(self._folder / RUNNING_LOCK):
                os.kill(self._record()["supervisor"], signal.SIGTERM)
                locks.lock(self._folder / RUNNING_LOCK).close()
                if self._supervisor is not None:
                    self._supervisor.wait()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while time.monotonic() < deadline and locks.is_locked(self._folder / RUNNING_LOCK):
            try:
                urllib.request.urlopen(self.url + self._health_path, timeout=10).close()
                return
            except OSError:
                time.sleep(0.1)
        raise PawlError(f"The local {self._name} server did not start. Its log is {self._folder / 'server.log'}.")

    def _record(self) -> dict[str, int]:
        return files.read_record(self._folder / "server.json") or {}

    def _start_if_absent(self) -> None:
        running = locks.try_lock(self._folder / RUNNING_LOCK)
        if running is None:
            return
        with running, _claim_port(self._usual_port) as claim, (self._folder / "server.log").open("w") as log:
            port = claim.getsockname()[1]
            launch = self._launch(port)
            self._supervisor = subprocess.Popen(
                [sys.executable, "-P", "-m", "pawl.infra.supervisor", str(self._folder), *launch.command],
                env=launch.environment,
                cwd=self._folder,
                pass_fds=[running.fileno(), claim.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            files.write_record(self._folder / "server.json", {"port": port, "supervisor": self._supervisor.pid})


def _claim_port(usual: int) -> socket.socket:
    """A server takes seconds to bind its port. Holding the same UDP port keeps other Pawl homes off it meanwhile."""
    for wanted in (usual, *[0] * 20):
        claim = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            with socket.create_server((LOOPBACK, wanted)) as probe:
                claim.bind(probe.getsockname())
            return claim
        except OSError:
            claim.close()
    raise PawlError("No port is free on the loopback interface.")
