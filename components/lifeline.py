"""Tying the life of other processes to this one's."""

import fcntl
import os
import signal
from typing import Any


def lifeline(group: int) -> list[Any]:
    """A pipe that kills a process group when it is closed, as it is when this process dies.

    Linux signals the owner of one end when the other closes. That needs no thread in the child, which may be stopped
    or stuck in a kernel, and it reaches every descendant.
    """
    ends = [os.fdopen(end, mode, buffering=0) for end, mode in zip(os.pipe(), ("rb", "wb"), strict=True)]
    for end in ends:
        fcntl.fcntl(end, fcntl.F_SETOWN, -group)
        fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
    return ends
