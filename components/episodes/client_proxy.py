"""Leads an agent's OpenAI clients to the policy: by environment variables that its code cannot undo, and by a proxy.

A client that is made at import time is older than any episode, so all episodes share its URL. The proxy listens there,
asks the kernel which process made each connection, and relays it to that episode's own URL. Any other caller gets
status 401. The proxy is a separate process, since threads do not survive the fork server's forks.
"""

import ast
import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
from collections.abc import Iterator
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from pawl.components.core.relocation import relocated

_NO_PROXY = ("no_proxy", "NO_PROXY")
PLACEHOLDER_KEY = "unused"  # Clients insist on a key. An episode is known by its URL or its process.
_BACKLOG = 4096
_CHUNK = 1 << 16
_REQUEST_LINE = re.compile(rb"\A([A-Z]+ )(?=/\S* HTTP/1\.[01]\r\n)")
_TABLE_READS = 3  # A reading of the kernel's table may miss a socket while others come and go.
_OUTSIDE_EPISODES = (
    "The policy answers only within an episode, and not while the agent's file is being loaded. Make the call in the "
    "agent's function. To call another model, give that function a parameter base_url."
)


class _GuardedEnviron(os._Environ[str]):
    """An `os.environ` that ignores changes to pinned variables, as by `load_dotenv`, and never proxies loopback."""

    pinned: dict[str, str]

    def __setitem__(self, name: str, value: str) -> None:
        if name in _NO_PROXY and value != "*" and "127.0.0.1" not in value.split(","):
            value = f"{value},127.0.0.1".lstrip(",")
        super().__setitem__(name, self.pinned.get(name, value))

    def __delitem__(self, name: str) -> None:
        if name not in self.pinned:
            super().__delitem__(name)

    def popitem(self) -> tuple[str, str]:
        """Remove a variable that is not pinned. `clear` calls this until it raises."""
        for name in self.keys() - self.pinned.keys():
            return name, self.pop(name)
        raise KeyError


def guard_variables() -> None:
    """Keep this process's calls of the policy away from proxies. Call it before loading an agent."""
    environ: Any = os.environ
    environ.__class__, environ.pinned = _GuardedEnviron, {}  # In place, for modules that hold the object already.
    for name in _NO_PROXY:
        os.environ[name] = os.environ.get(name) or os.environ.get(name.swapcase(), "")


def point_clients_at(base_url: str) -> None:
    """Make every OpenAI client that is given no address use this one, and take the user's key out of its reach."""
    assert isinstance(os.environ, _GuardedEnviron)
    os.environ.pinned = {
        "OPENAI_BASE_URL": base_url,
        "OPENAI_API_BASE": base_url,  # LlamaIndex, LangChain and LiteLLM read this one.
        "OPENAI_API_KEY": PLACEHOLDER_KEY,
        "OPENAI_API_TYPE": "openai",  # Azure's variables would otherwise divert the calls of `openai.chat`.
        "OPENAI_PROXY": "",  # LangChain uses it whatever no_proxy says.
        "OPENAI_AGENTS_DISABLE_TRACING": "1",  # The Agents SDK uploads each conversation to OpenAI by default.
    }
    os.environ.update(os.environ.pinned)


def declares_base_url(reference: str) -> bool:
    """Return whether an agent's source shows a parameter `base_url`. This must be known before its file is run."""
    source, _, name = reference.rpartition(":")
    path = (relocated(source) or Path(source)) if source.endswith(".py") else Path(f"{source.replace('.', '/')}.py")
    try:
        statements = ast.parse(path.read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return False
    functions = [x for x in statements if isinstance(x, ast.FunctionDef | ast.AsyncFunctionDef) and x.name == name]
    return any(each.arg == "base_url" for x in functions[-1:] for each in (*x.args.args, *x.args.kwonlyargs))


class ClientProxy:
    """The fork server's handle on the proxy, whose process ends once the fork server and all its episodes have."""

    def __init__(self, model: str) -> None:
        self._model, self._listener = model, socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/v1"
        self._start()

    def ensure_running(self) -> None:
        if self._process.poll() is not None:
            self._registry.close()
            self._start()

    def register(self, base_url: str) -> None:
        """Send the calls of this process, and of those that it starts, to an episode's URL."""
        self._listener.close()
        self._registry.send(f"{os.getpid()} {base_url}".encode())

    def _start(self) -> None:
        self._registry, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            descriptors = self._listener.fileno(), theirs.fileno()
            command = [sys.executable, "-P", "-m", __name__, *map(str, descriptors), self._model]
            # In a new process group, so that running episodes keep it when a dead fork server's group is killed.
            self._process = subprocess.Popen(command, pass_fds=descriptors, stdin=subprocess.DEVNULL, process_group=0)


class _Relay:
    def __init__(self, registry: socket.socket, model: str) -> None:
        self._registry, self._model, self._fork_server = registry, model, os.getppid()
        self._urls: dict[int, str] = {}  # By the episode's process, oldest first.
        self._is_over = asyncio.Event()

    async def serve(self, listener: socket.socket) -> None:
        self._registry.setblocking(False)
        asyncio.get_running_loop().add_reader(self._registry, self._read_registry)
        await asyncio.start_server(self._connect, sock=listener, backlog=_BACKLOG)
        await self._is_over.wait()

    def _read_registry(self) -> None:
        self._urls = {pid: url for pid, url in self._urls.items() if psutil.pid_exists(pid)}
        with contextlib.suppress(BlockingIOError):
            while message := self._registry.recv(_CHUNK):
                pid, url = message.decode().split()
                self._urls[int(pid)] = url
            self._is_over.set()

    async def _connect(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError):
            self._read_registry()  # An episode registers before it connects.
            caller = self._caller(writer.get_extra_info("peername"), writer.get_extra_info("sockname"))
            if caller in self._urls:
                await _relay(reader, writer, self._urls[caller])
            elif caller is None:
                await _answer(reader, writer, 401, _error("This address answers only the episodes of its own run."))
            elif (await reader.readline()).startswith(b"GET /v1/models "):
                model = {"id": self._model, "object": "model", "created": 0, "owned_by": "pawl"}
                await _answer(reader, writer, 200, {"object": "list", "data": [model]})
            else:
                await _answer(reader, writer, 400, _error(_OUTSIDE_EPISODES))

    def _caller(self, theirs: tuple[str, int], ours: tuple[str, int]) -> int | None:
        """Return the process id of the episode that holds the connection's other end, or else the fork server's."""
        for _ in range(_TABLE_READS):
            if link := _socket_link(theirs, ours):
                return next((owner for owner, pid in self._processes() if _holds(pid, link)), None)
        return None

    def _processes(self) -> Iterator[tuple[int, int]]:
        """Yield each process as (its episode's or the fork server's id, its own id), with the likeliest first."""
        yield from ((pid, pid) for pid in (*reversed(self._urls), self._fork_server))
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(self._fork_server).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    episodes = (parent.pid for parent in process.parents() if parent.pid in self._urls)
                    yield next(episodes, self._fork_server), process.pid


def _socket_link(local: tuple[str, int], remote: tuple[str, int]) -> str | None:
    """Return a socket's name in /proc/PID/fd. psutil would read the kernel's whole table again for each process."""
    ends = " ".join(
        f"{int.from_bytes(socket.inet_aton(x), sys.byteorder):08X}:{port:04X}" for x, port in (local, remote)
    )
    with Path("/proc/net/tcp").open() as table:
        return next((f"socket:[{line.split()[9]}]" for line in table if f"{ends} 01 " in line), None)


def _holds(pid: int, link: str) -> bool:
    with contextlib.suppress(OSError):
        for entry in list(Path(f"/proc/{pid}/fd").iterdir()):
            with contextlib.suppress(OSError):
                if str(entry.readlink()) == link:
                    return True
    return False


async def _relay(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, base_url: str) -> None:
    """Copy bytes both ways until either side closes, so that the replica sees when a client gives up."""
    url = urlsplit(base_url)
    prefix = url.path.removesuffix("/v1").encode()
    replies, requests = await asyncio.open_connection(url.hostname, url.port)

    async def copy(source: asyncio.StreamReader, target: asyncio.StreamWriter) -> None:
        with contextlib.closing(target), contextlib.suppress(OSError):
            while chunk := await source.read(_CHUNK):
                # A client waits for each reply, so a request begins a chunk.
                target.write(_REQUEST_LINE.sub(rb"\g<1>" + prefix, chunk))
                await target.drain()

    await asyncio.gather(copy(reader, requests), copy(replies, writer))


async def _answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, status: int, body: Any) -> None:
    """Reply and close, so that no forked episode inherits the connection in its client's pool."""
    content = json.dumps(body).encode()
    headers = f"Content-Type: application/json\r\nContent-Length: {len(content)}\r\nConnection: close"
    writer.write(f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n{headers}\r\n\r\n".encode() + content)
    async with asyncio.timeout(10):  # Closing on an unread request would reset the connection.
        while await reader.read(_CHUNK):
            pass


def _error(message: str) -> dict[str, Any]:
    return {"error": {"message": message, "type": "invalid_request_error", "param": None, "code": None}}


if __name__ == "__main__":
    listener, registry = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:3])
    asyncio.run(_Relay(registry, sys.argv[3]).serve(listener))
