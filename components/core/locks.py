"""File locks, which the kernel releases however their holder ends."""

import fcntl
from pathlib import Path
from typing import IO


def lock(path: Path, *, shared: bool = False) -> IO[str]:
    """Wait for the lock and return the open file. Closing the file releases the lock."""
    stream = path.open("a+")
    fcntl.flock(stream, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
    return stream


def try_lock(path: Path) -> IO[str] | None:
    stream = path.open("a+")
    try:
        fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        stream.close()
        return None
    return stream


def is_locked(path: Path) -> bool:
    try:
        with path.open() as stream:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
