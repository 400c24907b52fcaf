"""A server on loopback that runs for as long as any Pawl process uses it.

Users hold a shared lock. The last to leave stops the server, and if all are killed its supervisor does. If the
server dies, a user starts it again on the same port.
"""

import contextlib
import http.client
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from pawl.components.errors import PawlError
from pawl.components.storage import files, locks
from pawl.infra.supervisor import CHANGE_LOCK, RUNNING_LOCK, USERS_LOCK

LOOPBACK = "127.0.0.1"
_START_SECONDS = 300
_TRIES = 5  # Starts in a row after which it never answered.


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
            has_users = locks.is_locked(self._folder / USERS_LOCK)
            self._membership = locks.lock(self._folder / USERS_LOCK, shared=True)
            if not has_users:  # Otherwise they keep it running, at the address that they know.
                self._start_if_absent([self._usual_port, *[0] * 20])
            self._port = self._record()["port"]
        self.url = f"http://{LOOPBACK}:{self._port}"
        self._leaving = threading.Event()
        self._keeper = threading.Thread(target=self._keep_running, name=f"pawl-{self._name}", daemon=True)
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._keeper.join()
        with locks.lock(self._folder / CHANGE_LOCK):
            self._membership.close()
            if not locks.is_locked(self._folder / USERS_LOCK) and locks.is_locked(self._folder / RUNNING_LOCK):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self._record()["supervisor"], signal.SIGTERM)
                locks.lock(self._folder / RUNNING_LOCK).close()
                if self._supervisor is not None:
                    self._supervisor.wait()

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while not self._answers():
            if time.monotonic() > deadline or not self._keeper.is_alive():
                log = self._folder / "server.log"
                raise PawlError(f"The local {self._name} server did not start. Its log is {log}.")
            time.sleep(0.1)

    def _answers(self) -> bool:
        try:
            urllib.request.urlopen(self.url + self._health_path, timeout=10).close()
        except (OSError, http.client.HTTPException):
            return False
        return True

    def _keep_running(self) -> None:
        tries = 0
        while not self._leaving.wait(0.5):
            with locks.lock(self._folder / CHANGE_LOCK):
                if not locks.is_locked(self._folder / RUNNING_LOCK):
                    if (tries := tries + 1) > _TRIES:
                        return
                    with contextlib.suppress(PawlError, OSError):
                        self._start_if_absent([self._port], "a")
            if tries and self._answers():
                tries = 0

    def _record(self) -> dict[str, int]:
        return files.read_record(self._folder / "server.json") or {}

    def _start_if_absent(self, ports: Sequence[int], log_mode: str = "w") -> None:
        running = locks.try_lock(self._folder / RUNNING_LOCK)
        if running is None:
            return
        with running, _claim_port(ports) as claim, (self._folder / "server.log").open(log_mode) as log:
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


def running_url(folder: Path) -> str | None:
    if not (folder / CHANGE_LOCK).exists():
        return None
    with locks.lock(folder / CHANGE_LOCK):
        record = files.read_record(folder / "server.json") if locks.is_locked(folder / RUNNING_LOCK) else None
    return f"http://{LOOPBACK}:{record['port']}" if record else None


def _claim_port(ports: Sequence[int]) -> socket.socket:
    """A server takes seconds to bind its port. Holding the same UDP port keeps other Pawl homes off it meanwhile."""
    for wanted in ports:
        claim = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        try:
            with socket.create_server((LOOPBACK, wanted)) as probe:
                claim.bind(probe.getsockname())
            return claim
        except OSError:
            claim.close()
    raise PawlError("No port is free on the loopback interface.")
