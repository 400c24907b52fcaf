"""The failures that reach users as a message and not as a traceback."""

import errno
import os


class PawlError(Exception):
    """A failure whose message says what happened and what to do about it."""


class InputError(PawlError):
    """A recipe, file, row or directory cannot be used. Nothing was changed."""


class OutOfMemoryError(PawlError):
    """Memory ran out. The same settings would fail again, so this is never retried."""


class DamagedError(InputError):
    """A stored file is missing, cut short or altered."""


class WorkerLostError(PawlError):
    """A worker's process died."""


class CannotLearnError(PawlError):
    """More steps would only waste the hardware."""


class RunStoppedError(PawlError):
    """The run was asked to stop. The same command continues it."""


def brief(error: BaseException) -> str:
    """An exception's type and message on one line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:500].rstrip(":")


def is_disk_full(error: BaseException) -> bool:
    """By the text, since safetensors and Ray pass the system's error on as one of their own."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))
