"""The command that makes this machine a node of a Ray cluster."""

import os
import socket
import time
from pathlib import Path
from typing import NoReturn

from pawl.components.core.handles import Listener
from pawl.components.errors import InputError, PawlError
from pawl.infra.process.environment import prepare_environment

HEAD_PORT = 6379
_HEAD_SECONDS = 120  # The nodes of one job start together, so the head may not be up yet.


def node(
    address: str,
    head: str | None = None,
    *,
    port: int = HEAD_PORT,
    cpus: int | None = None,
    gpus: int | None = None,
    listener: Listener = lambda event: None,
) -> NoReturn:
    """Run a node at this machine's `address` until interrupted. It joins `head`, or else is the head, on `port`."""
    prepare_environment()
    from pawl.infra.cluster.ray_cluster import ray_node
    from pawl.infra.workers.rendezvous import interface_of

    if ":" in address or interface_of(address) is None:  # An interface's IPv6 and MAC addresses have colons.
        raise InputError(f"{address} is not an IPv4 address of this machine.", key="--address")
    if min(cpus or 0, gpus or 0) < 0:
        raise InputError("--cpus and --gpus cannot be negative.")
    if not _has_token():
        raise InputError(
            "Whoever reaches a node's ports can run code on it. Set RAY_AUTH_TOKEN to one secret, such as the output "
            "of `openssl rand -hex 32`, for every node and for `pawl train`, and leave RAY_AUTH_MODE unset."
        )
    if head is None:
        try:
            socket.create_server((address, port or -1)).close()  # Port 0 would mean any, which no node could join.
        except (OSError, OverflowError) as error:
            raise InputError(f"cannot listen on {address}:{port} ({error}).", key="--port") from None
    else:
        head = _wait_for_head(head, listener)
    with ray_node(address, head, port, cpus, gpus) as dead_processes:
        listener(f"Node {address} is up. Train with RAY_ADDRESS={head or f'{address}:{port}'}. Ctrl-C stops the node.")
        while not (dead := dead_processes()):
            time.sleep(1)
    raise PawlError(f"Ray's {' and '.join(dead)} ended, as happens when the head is lost. Start the node again.")


def _has_token() -> bool:
    """Return whether Ray will ask its peers for a token, and has one."""
    is_named = os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH")
    is_on = os.environ.get("RAY_AUTH_MODE", "token").lower() == "token"
    return is_on and bool(is_named or Path("~/.ray/auth_token").expanduser().is_file())


def _wait_for_head(head: str, listener: Listener) -> str:
    """Wait until the head answers, and return its address and port."""
    host, _, port = (head if ":" in head else f"{head}:{HEAD_PORT}").rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"{head} is not the address of a head: write HOST or HOST:PORT.")
    deadline = None
    while True:
        try:
            with socket.create_connection((host, int(port)), timeout=5) as connection:
                return f"{connection.getpeername()[0]}:{port}"
        except OSError as error:
            if deadline is None:
                deadline = time.monotonic() + _HEAD_SECONDS
                listener(f"Waiting up to {_HEAD_SECONDS} s for the head at {host}:{port}.")
            if time.monotonic() > deadline:
                raise InputError(f"No head answers at {host}:{port} ({error}).") from None
            time.sleep(1)
