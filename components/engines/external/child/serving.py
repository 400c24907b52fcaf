"""The loop that answers Pawl's calls, on the socket whose descriptor is the process's first argument."""

import os
import pickle
import sys
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Protocol

Delta = tuple[str, list[int], list[float], bool]  # A request id, new token ids, their logprobs, and whether it ended.


class Driver(Protocol):
    """The calls that Pawl makes to an external engine. `ExternalEngine` is the caller."""

    def step(self, joining: dict[str, dict[str, Any]]) -> tuple[list[Delta], dict[str, int]]:
        """Add the requests and run until any has new tokens. Also return the draft counts since the last call."""

    def abort(self, request_ids: list[str]) -> None: ...

    def routes(self, request_ids: list[str]) -> list[bytes]:
        """Return and forget the experts of requests that record routes, and that have ended or been aborted.

        Each is int16 [tokens, layers, top_k] from the prompt's first token, and is empty if the request was waiting.
        """

    def begin_update(self) -> None:
        """Prepare for new weights. Every request has ended or been aborted."""

    def load(self, bucket: dict[str, Any]) -> None:
        """Load a bucket with `buckets.read_bucket`, and return once no rank needs the bucket's memory."""

    def end_update(self) -> None:
        """Finish the weight update, and empty the prefix cache."""

    def load_adapter(self, folder: str) -> None:
        """Use the peft adapter in `folder` from now on, and empty the prefix cache. No request is running."""

    def sleep(self) -> None:
        """Free the GPU memory of the weights and the cache, if it is awake. Save only an adapter's base."""

    def wake_weights(self) -> None:
        """Allocate the weights again. Unless saved, their values are undefined until an update has ended."""

    def wake_cache(self) -> None: ...

    def take_gpu_peak(self) -> int:
        """Return the most bytes that any rank has had allocated on its GPU since the last call."""

    def close(self) -> None: ...


def serve(start: Callable[[dict[str, Any]], Driver], refusals: tuple[type[Exception], ...] = ()) -> None:
    """Build a driver and answer calls to it. `refusals` are the engine's errors for bad input, never retried."""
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
