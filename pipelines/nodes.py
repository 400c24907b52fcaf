"""Make this machine a node of a Ray cluster."""

import ipaddress
import os
import socket
import time
from typing import NoReturn

from pawl.components.errors import InputError, PawlError
from pawl.components.handles import Listener
from pawl.infra.environment import prepare_environment

HEAD_PORT = 6379
_HEAD_SECONDS = 120  # The nodes of one job start together.


def node(
    address: str,
    head: str | None = None,
    *,
    port: int = HEAD_PORT,
    cpus: int | None = None,
    gpus: int | None = None,
    listener: Listener = lambda event: None,
) -> NoReturn:
    """Serve until interrupted. `address` is this machine's own. Without `head` to join, it is the head, on `port`."""
    prepare_environment()
    from pawl.infra.cluster import ray_node
    from pawl.infra.workers.meeting import interface_of

    if not _is_ipv4(address) or interface_of(address) is None:
        raise InputError(f"--address: {address} is not an IPv4 address of this machine.")
    if min(cpus or 0, gpus or 0) < 0:
        raise InputError("--cpus and --gpus cannot be negative.")
    if "RAY_AUTH_MODE" not in os.environ:
        raise InputError(
            "Whoever reaches a node's ports can run code on it. Set RAY_AUTH_TOKEN to one secret, such as the output "
            "of `openssl rand -hex 32`, for every node and for `pawl train`."
        )
    if head is None:
        _require_free(address, port)
    else:
        head = _reached(head, listener)
    with ray_node(address, head, port, cpus, gpus) as dead_processes:
        listener(f"Node {address} is up. Train with RAY_ADDRESS={head or f'{address}:{port}'}. Ctrl-C stops the node.")
        while not (dead := dead_processes()):
            time.sleep(1)
    raise PawlError(f"Ray's {' and '.join(dead)} ended, as happens when the head is lost. Start the node again.")


def _is_ipv4(text: str) -> bool:
    try:
        return bool(ipaddress.IPv4Address(text))
    except ValueError:
        return False


def _require_free(address: str, port: int) -> None:
    try:
        socket.create_server((address, port or -1)).close()
    except (OSError, OverflowError) as error:
        raise InputError(f"--port: cannot listen on {address}:{port} ({error}).") from None


def _reached(head: str, listener: Listener) -> str:
    """The head's address and port, once it answers."""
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
