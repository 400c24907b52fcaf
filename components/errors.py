"""The errors that reach users as a message, without a traceback."""

import errno
import os

from pawl.components.secrets import masked


class PawlError(Exception):
    """A failure whose message says what happened and what to do about it."""


class InputError(PawlError):
    """A recipe, file, row or directory cannot be used. Nothing was changed.

    `key` is the recipe key or option concerned, and `hint` is a sentence that says what to do. They are kept apart from
    `message` so that a caller can report the same problem under another key or with other advice.
    """

    def __init__(self, message: str, *, key: str | None = None, hint: str | None = None) -> None:
        super().__init__(message)
        self.message, self.key, self.hint = message, key, hint

    def __str__(self) -> str:
        text = f"{self.key}: {self.message}" if self.key else self.message
        return f"{text.removesuffix('.')}. {self.hint}" if self.hint else text


class RowError(ValueError):
    """A row, message or image cannot be used. The caller adds where it came from, such as the file and line."""


class OutOfMemoryError(PawlError):
    """Memory ran out. The same settings would fail again, so this is never retried."""


class DamagedError(InputError):
    """A stored file is missing, cut short or altered."""


class WorkerLostError(PawlError):
    """A worker's process died."""


class CannotLearnError(PawlError):
    """The run has stopped learning, so more steps would only waste the hardware."""


class RunStoppedError(PawlError):
    """The run was asked to stop. The same command continues it."""


def brief(error: BaseException) -> str:
    """Return an exception's type and message on one line, with secrets masked."""
    return " ".join(masked(f"{type(error).__name__}: {error}").split())[:500].rstrip(":")


def is_disk_full(error: BaseException) -> bool:
    """Return whether an error's text reports a full disk. safetensors and Ray wrap the system's error in theirs."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


def is_allocation_failure(error: BaseException) -> bool:
    """Return whether memory ran out. Only the text shows it, as torch's CPU allocator raises a `RuntimeError`."""
    signs = ("out of memory", "can't allocate memory", "cannot allocate memory", "bad_alloc", "alloc_failed")
    return isinstance(error, MemoryError) or any(sign in str(error).lower() for sign in signs)
