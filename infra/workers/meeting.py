"""Where the ranks of a pool on several nodes meet: a port of rank 0's, on its node's address alone."""

import os
import socket

import psutil
import ray

_ADDRESS, _DESCRIPTOR = "PAWL_RANKS_ADDRESS", "PAWL_RANKS_DESCRIPTOR"


def own_address() -> str:
    return ray.util.get_node_ip_address()


def listen() -> str:
    """On rank 0. The port is held from here on, so no other process can take it before torch does."""
    server = socket.create_server((own_address(), 0), backlog=socket.SOMAXCONN)
    host, port = server.getsockname()
    os.environ[_DESCRIPTOR] = str(server.detach())
    return f"{host}:{port}"


def remember(address: str) -> None:
    os.environ[_ADDRESS] = address


def place() -> tuple[str, int, int | None]:
    """The host, the port, and on rank 0 the socket that listens there."""
    host, _, port = os.environ[_ADDRESS].rpartition(":")
    return host, int(port), int(os.environ[_DESCRIPTOR]) if _DESCRIPTOR in os.environ else None


def interface_of(address: str) -> str | None:
    """None if this machine has no such address."""
    return next((name for name, own in psutil.net_if_addrs().items() if any(x.address == address for x in own)), None)
