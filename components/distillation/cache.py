"""A teacher's answers, kept under a hash of what it was asked. Runs share them, and may lose them at any time."""

import contextlib
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pawl.components.storage.files import arrays_digest, write_atomically

_UNUSED_SECONDS = 30 * 86_400
_SPARE_BYTES = 5 << 30  # Of the disk, which the run's own files need more.
_ENTRIES = f"{'[0-9a-f]' * 2}/{'[0-9a-f]' * 62}.answer"  # The folder may hold other things too.


class AnswerCache:
    """A folder that is damaged, full or read-only costs time and nothing else."""

    def __init__(self, folder: Path, most_bytes: float, writers: int = 1) -> None:
        self._folder, used = folder, 0
        for path in folder.glob(_ENTRIES):
            with contextlib.suppress(OSError):
                if (status := path.stat()).st_mtime < time.time() - _UNUSED_SECONDS:
                    path.unlink()
                else:
                    used += status.st_size
        self._room = (most_bytes - used) / writers

    def get(self, key: str) -> dict[str, np.ndarray] | None:
        try:
            with safe_open(self._path(key), "np") as stored:
                arrays = {name: stored.get_tensor(name) for name in list(stored.keys())}
                is_sound = stored.metadata() == {"sha256": key + arrays_digest(arrays)}
        except (OSError, SafetensorError, TypeError):
            return None
        with contextlib.suppress(OSError):
            self._path(key).touch()
        return arrays if is_sound else None

    def put(self, key: str, arrays: Mapping[str, np.ndarray]) -> None:
        content = save(dict(arrays), {"sha256": key + arrays_digest(arrays)})
        with contextlib.suppress(OSError):
            self._folder.mkdir(parents=True, exist_ok=True)
            disk = shutil.disk_usage(self._folder)
            if len(content) <= min(self._room, disk.free - min(_SPARE_BYTES, disk.total / 10)):
                write_atomically(self._path(key), content, sync_folder=False)
                self._room -= len(content)

    def _path(self, key: str) -> Path:
        return self._folder / key[:2] / f"{key[2:]}.answer"
