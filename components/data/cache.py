"""What a pass over a large dataset found, kept so that the next process to open it need not look again."""

import contextlib
import hashlib
import time
import uuid
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np

from pawl.components.home import pawl_home
from pawl.components.storage.files import digest_of

MIN_ROWS = 20_000  # Fewer are read again in a moment.
_UNUSED_SECONDS = 30 * 86_400


def remembered(num_rows: int, inputs: Callable[[], tuple[Any, ...]], compute: Callable[[], np.ndarray]) -> np.ndarray:
    """`inputs` must name everything that the result depends on. A cache that is damaged or read-only costs time."""
    if num_rows < MIN_ROWS:
        return compute()
    folder = pawl_home() / "scans"
    path = folder / f"{digest_of(_code_digest(), *inputs())}.npz"
    with contextlib.suppress(OSError, ValueError, KeyError, EOFError, BadZipFile), np.load(path) as stored:
        result = stored["result"]  # The archive's checksum is verified on reading.
        with contextlib.suppress(OSError):
            path.touch()
        return result
    result = compute()
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f"{uuid.uuid4().hex}.npz"  # Several processes may write the same entry at once.
        np.savez(partial, result=result)
        partial.replace(path)
        for other in folder.glob("*.npz"):
            if other.stat().st_mtime < time.time() - _UNUSED_SECONDS:
                other.unlink()
    return result


@cache
def _code_digest() -> str:
    code = b"".join(file.read_bytes() for file in sorted(Path(__file__).parent.glob("*.py")))
    return hashlib.sha256(code + version("transformers").encode()).hexdigest()
