"""The script with which a local Ray starts a worker: `fork_client.py SERVER SETUP_SCRIPT WORKER_SCRIPT ARGUMENT...`.

It asks the fork server for a worker, and ends when that worker does. It can import only the standard library.
"""

import contextlib
import marshal
import os
import socket
import struct
import sys

STREAMS = (0, 1, 2)


def is_same_user(connection: socket.socket) -> bool:
    """Return whether the peer runs as this user. An abstract socket leaves no file behind, but has no permissions."""
    _, user, _ = struct.unpack("iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.getuid()


def _run_forked(server_name: str, command: list[str]) -> bool:
    """Have the server fork a worker, and wait until that worker ends. Return False if none was started."""
    with socket.socket(socket.AF_UNIX) as connection, contextlib.suppress(OSError):
        connection.connect(f"\0{server_name}")
        if is_same_user(connection):
            socket.send_fds(connection, [b"."], STREAMS)
            connection.sendall(marshal.dumps((command, dict(os.environ))))
            if connection.recv(1):
                with contextlib.suppress(OSError):
                    connection.recv(1)
                return True
    return False


def start_worker(server_name: str, setup_script: str, command: list[str]) -> None:
    has_custom_python = any(word.startswith("--serialized-runtime-env-context") for word in command)
    if has_custom_python or not _run_forked(server_name, [x for x in command if not x.startswith("--language=")]):
        os.execv(sys.executable, [sys.executable, setup_script, *command])


if __name__ == "__main__":
    start_worker(sys.argv[1], sys.argv[2], sys.argv[3:])
