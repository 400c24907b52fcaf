"""The address at which ranks on several nodes find each other: a port of rank 0, bound only to its node's address."""

import os
import socket

import psutil

_ADDRESS, _DESCRIPTOR = "PAWL_RANKS_ADDRESS", "PAWL_RANKS_DESCRIPTOR"


def node_address() -> str:
    import ray  # Ranks on a single node must work even where Ray is not installed.

    return ray.util.get_node_ip_address()


def listen() -> str:
    """Open a port on rank 0 and return its address. It stays open, so that nothing else takes it before torch."""
    server = socket.create_server((node_address(), 0), backlog=socket.SOMAXCONN)
    host, port = server.getsockname()
    os.environ[_DESCRIPTOR] = str(server.detach())
    return f"{host}:{port}"


def remember(address: str) -> None:
    os.environ[_ADDRESS] = address


def endpoint() -> tuple[str, int, int | None]:
    """Return the remembered host and port and, on rank 0, the descriptor of the socket that listens there."""
    host, _, port = os.environ[_ADDRESS].rpartition(":")
    return host, int(port), int(os.environ[_DESCRIPTOR]) if _DESCRIPTOR in os.environ else None


def interface_of(address: str) -> str | None:
    """Return the network interface that has this address, or None if this machine has none."""
    return next((name for name, own in psutil.net_if_addrs().items() if any(x.address == address for x in own)), None)
