"""A server on loopback that runs for as long as any Pawl process uses it.

The processes that use it, its users, hold a shared lock. The last to leave stops the server, and if all are killed its
supervisor does. If the server dies, a user restarts it on the same port. Each user keeps that port reserved, so that
no other account can take it meanwhile and be sent the credential.
"""

import contextlib
import http.client
import os
import secrets
import signal
import socket
import subprocess
import threading
import time
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pawl.components.core import files, locks
from pawl.components.core.home import credential
from pawl.components.errors import InputError, PawlError
from pawl.infra.process.entry_points import EntryPoint
from pawl.infra.services.supervisor import CHANGE_LOCK, RUNNING_LOCK, USERS_LOCK

LOOPBACK = "127.0.0.1"
USER = "pawl"
SIGN_IN_PATH = "/sign-in"
CREDENTIAL_VARIABLE = "PAWL_SERVER_CREDENTIAL"
TOKEN_VARIABLE = "PAWL_SERVER_TOKEN"
_START_SECONDS = 300
_TRIES = 5  # Give up after this many restarts in a row without an answer.

ServerLaunch = tuple[list[str], dict[str, str]]  # The command and the environment variables that start a server.


class LocalServer:
    """A context manager that starts the server, or joins the running one, without waiting for it to answer.

    The launched program must serve its app behind `auth_guard.Guard`, on an `auth_guard.shared_socket`.
    """

    def __init__(
        self, name: str, folder: Path, usual_port: int, health_path: str, launch: Callable[[int], ServerLaunch]
    ):
        self._name = name
        self._folder = folder
        self._record_file = folder / "server.json"
        self._usual_port = usual_port
        self._health_path = health_path
        self._launch = launch
        self._supervisor: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> "LocalServer":
        with locks.lock(self._folder / CHANGE_LOCK), contextlib.ExitStack() as held:
            if locks.is_locked(self._folder / USERS_LOCK):  # Other users keep it running, and know its address.
                self._join(held)
            else:
                self._stop()  # A server that has lost its users is about to end.
                self.credential, self._token = credential(self._name.lower(), f"{USER}:"), secrets.token_hex(16)
                self._port = held.enter_context(_reserve_any([self._usual_port, *[0] * 20])).getsockname()[1]
                self._start_if_absent("w")
            self._membership = held.enter_context(locks.lock(self._folder / USERS_LOCK, shared=True))
            self._held = held.pop_all()
        self.url = f"http://{LOOPBACK}:{self._port}"
        self.sign_in_link = f"{self.url}{SIGN_IN_PATH}#{self._token}"
        self._leaving = threading.Event()
        self._keeper = threading.Thread(target=self._keep_running, name=f"pawl-{self._name}", daemon=True)
        self._keeper.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        self._keeper.join()
        if not self._has_folder():  # Its locks and its record are gone, or are now another server's.
            self._held.close()
            if self._supervisor is not None:
                self._supervisor.terminate()
                self._supervisor.wait()
            return
        with self._held, contextlib.suppress(FileNotFoundError), locks.lock(self._folder / CHANGE_LOCK):
            self._held.close()
            if not locks.is_locked(self._folder / USERS_LOCK):
                self._stop()

    def is_kept_running(self) -> bool:
        """Return whether the server runs or will be started again. That ends if its folder is deleted."""
        return self._keeper.is_alive() and self._has_folder()

    def _has_folder(self) -> bool:
        try:
            return os.path.samestat(os.fstat(self._membership.fileno()), (self._folder / USERS_LOCK).stat())
        except OSError:
            return False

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
        while not self._leaving.wait(0.5) and self._has_folder():
            with contextlib.suppress(FileNotFoundError), locks.lock(self._folder / CHANGE_LOCK):
                if not locks.is_locked(self._folder / RUNNING_LOCK):
                    if (tries := tries + 1) > _TRIES:
                        return
                    with contextlib.suppress(OSError):
                        self._start_if_absent("a")
            if tries and self._answers():
                tries = 0

    def _record(self) -> dict[str, Any]:
        return files.read_record(self._record_file) or {}

    def _join(self, held: contextlib.ExitStack) -> None:
        record = self._record()
        if "credential" not in record:
            raise InputError(
                f"An earlier release of Pawl is running a {self._name} server from {self._folder}, which any account "
                "on this machine can use. Stop its `pawl ui`, `pawl serve` and runs, or set another PAWL_HOME."
            )
        self._port, self.credential, self._token = record["port"], record["credential"], record["token"]
        try:
            held.enter_context(_reserve(self._port))
        except OSError:
            raise InputError(
                f"The {self._name} server of {self._folder} uses port {self._port}, which another program has here. "
                "If the server is on another machine, give each machine a PAWL_HOME of its own."
            ) from None

    def _stop(self) -> None:
        if locks.is_locked(self._folder / RUNNING_LOCK) and (supervisor := self._record().get("supervisor")):
            with contextlib.suppress(ProcessLookupError):
                os.kill(supervisor, signal.SIGTERM)
            locks.lock(self._folder / RUNNING_LOCK).close()
            if self._supervisor is not None:
                self._supervisor.wait()

    def _start_if_absent(self, log_mode: str) -> None:
        running = locks.try_lock(self._folder / RUNNING_LOCK)
        if running is None:
            return
        with running, (self._folder / "server.log").open(log_mode) as log:
            command, environment = self._launch(self._port)
            self._supervisor = subprocess.Popen(
                EntryPoint.SUPERVISOR.command(self._folder, *command),
                env=environment | {CREDENTIAL_VARIABLE: self.credential, TOKEN_VARIABLE: self._token},
                cwd=self._folder,
                pass_fds=[running.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
            record = {"port": self._port, "supervisor": self._supervisor.pid}
            files.write_record(self._record_file, record | {"credential": self.credential, "token": self._token})
            self._record_file.chmod(0o600)


def running_url(folder: Path) -> str | None:
    """Return the address of the server that runs from this folder, or that its users are about to start again."""
    if not (folder / CHANGE_LOCK).exists():
        return None
    with locks.lock(folder / CHANGE_LOCK):
        record = files.read_record(folder / "server.json") if locks.is_locked(folder / USERS_LOCK) else None
    return f"http://{LOOPBACK}:{record['port']}" if record else None


def loopback_origin(url: str) -> str | None:
    """Return `http://127.0.0.1:PORT` if the URL names a port on loopback."""
    parts = urlsplit(url)
    host, _, port = parts.netloc.rpartition("@")[2].partition(":")
    return f"http://{LOOPBACK}:{port}" if parts.scheme == "http" and host in (LOOPBACK, "localhost") else None


def is_served_from(folder: Path, url: str) -> bool:
    """Return whether a URL that the user gave points to the local server that runs from `folder`."""
    return (origin := loopback_origin(url)) is not None and origin == running_url(folder)


def _reserve(port: int) -> socket.socket:
    """Bind a port without listening. The kernel then lets only this account's `SO_REUSEPORT` sockets listen there."""
    reservation = socket.socket()
    try:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Old connections may still be closing.
        reservation.bind((LOOPBACK, port))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 0)  # Left on, it would let anyone bind too.
    except OSError:
        reservation.close()
        raise
    return reservation


def _reserve_any(ports: Sequence[int]) -> socket.socket:
    """Reserve the first free port. Another PAWL_HOME of this account could share it, so its UDP port is the lock."""
    for wanted in ports:
        with contextlib.suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as turn:
            with socket.create_server((LOOPBACK, wanted)) as probe:
                turn.bind(probe.getsockname())
            return _reserve(turn.getsockname()[1])
    raise PawlError("No port is free on the loopback interface.")
