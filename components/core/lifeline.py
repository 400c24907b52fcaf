"""A pipe that kills a process group when this process dies."""

import fcntl
import os
import signal
from collections.abc import Iterable
from typing import IO


def lifeline(group: int | None = None) -> list[IO[bytes]]:
    """Return the ends of a pipe that kills the process `group` when it closes, as it does when this process dies.

    Linux signals the owner of one end of a pipe when the other end closes. That needs no thread in the child, which may
    be stopped or stuck in a kernel, and it reaches every descendant. Without a group, nothing happens until `tie`.
    """
    ends = [os.fdopen(end, mode, buffering=0) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True)]
    if group is not None:
        tie(ends, group)
    return ends


def tie(ends: Iterable[IO[bytes] | int], group: int) -> None:
    """Make a lifeline kill `group`. Any process that has copies of the two ends may call this."""
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
