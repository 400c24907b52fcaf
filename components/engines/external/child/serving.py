"""Answering Pawl's calls on the socket whose descriptor is the first argument."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol

Delta = tuple[str, list[int], list[float], bool]  # A ticket, new ids, their logprobs, and whether it has ended.


class Driver(Protocol):
    def step(self, joining: dict[str, dict[str, Any]]) -> tuple[list[Delta], dict[str, int]]:
        """Add these requests, and run until any has news. Also returns counts of drafts since the last call."""

    def abort(self, tickets: list[str]) -> None: ...

    def begin_update(self) -> None:
        """Every request has ended or been aborted."""

    def load(self, bucket: dict[str, Any]) -> None:
        """Returns once no rank needs the bucket's memory."""

    def end_update(self) -> None:
        """Also forgets all cached prefixes."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...

    def close(self) -> None: ...


def serve(start: Callable[[dict[str, Any]], Driver], refusals: tuple[type[Exception], ...] = ()) -> None:
    """`refusals` are the engine's errors for bad input, which another try would meet again."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)  # Pawl learns of this process's death when the socket closes.

    def reply(outcome: str, result: Any) -> None:
        connection.send_bytes(pickle.dumps((outcome, result), protocol=5))

    try:
        driver = start(connection.recv())
        reply("done", None)
        while True:
            method, arguments = connection.recv()
            reply("done", getattr(driver, method)(*arguments))
    except Exception as error:
        traceback.print_exc()
        is_refusal = isinstance(error, (ValueError, TypeError, NotImplementedError, *refusals))
        reply("refused" if is_refusal else "failed", " ".join(f"{type(error).__name__}: {error}".split()))
