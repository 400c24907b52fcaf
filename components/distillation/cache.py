"""A cache of teachers' outputs, keyed by a hash of the request. Runs share it, and entries may vanish at any time."""

import contextlib
import shutil
import time
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pawl.components.config.algorithms import OfflineTeacherSettings
from pawl.components.config.schema import Recipe
from pawl.components.core.files import arrays_digest, write_atomically
from pawl.components.core.home import private_folder
from pawl.components.errors import InputError

_UNUSED_SECONDS = 30 * 86_400
_SPARE_BYTES = 5 << 30  # Disk space that the cache leaves free for the run's files.
_ENTRIES = f"{'[0-9a-f]' * 2}/{'[0-9a-f]' * 62}.answer"  # The folder may hold other things too.


def teacher_cache_folder(recipe: Recipe) -> Path | None:
    """Return the folder in which the recipe caches its teachers' outputs, or None if it caches none."""
    algorithm = recipe.algorithm
    if not isinstance(algorithm, OfflineTeacherSettings) or not algorithm.cache_gb:
        return None
    folder = Path(algorithm.cache).expanduser().absolute() if algorithm.cache else private_folder("teachers")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is not a folder", key="algorithm.cache")
    return folder


class AnswerCache:
    """The cache in one folder. If that is damaged, full or read-only, the outputs are just computed again."""

    def __init__(self, folder: Path, max_bytes: float, writers: int = 1) -> None:
        self._folder, used = folder, 0
        for path in folder.glob(_ENTRIES):
            with contextlib.suppress(OSError):
                if (status := path.stat()).st_mtime < time.time() - _UNUSED_SECONDS:
                    path.unlink()
                else:
                    used += status.st_size
        self._room = (max_bytes - used) / writers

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
