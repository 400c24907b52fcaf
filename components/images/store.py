"""The image store, which keeps each image file once, under the SHA-256 of its bytes."""

import contextlib
import hashlib
import re
import shutil
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterator
from pathlib import Path

from pawl.components.core import files
from pawl.components.errors import DamagedError

_TOUCH_SECONDS = 3600  # A file's time says when it was last used. The mirror copies it again at each touch.


def is_hash(value: object) -> bool:
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{64}", value) is not None


class ImageStore:
    """A folder of images that many processes may use at once. The default is temporary, and goes with this object."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder or Path(tempfile.mkdtemp(prefix="pawl-images-"))
        if folder is None:
            weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def path(self, sha256: str) -> Path:
        return self.folder / sha256[:2] / sha256

    def add(self, content: bytes) -> str:
        """Store an image's bytes and return their hash. A damaged copy is replaced."""
        sha256 = hashlib.sha256(content).hexdigest()
        path = self.path(sha256)
        with contextlib.suppress(FileNotFoundError):
            if path.read_bytes() == content:
                if path.stat().st_mtime < time.time() - _TOUCH_SECONDS:
                    path.touch()
                return sha256
        temporary = path.with_name(f".{uuid.uuid4().hex}")
        files.write_atomically(temporary, content, sync_folder=False)
        temporary.replace(path)
        files.sync(path.parent)
        return sha256

    def read(self, sha256: str) -> bytes:
        path = self.path(sha256)
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise DamagedError(f"{path} is missing") from None
        if hashlib.sha256(content).hexdigest() != sha256:
            raise DamagedError(f"{path} does not match its hash")
        return content

    def unused_for(self, seconds: float) -> Iterator[str]:
        cutoff = time.time() - seconds
        return (path.name for path in files.files_in(self.folder) if path.stat().st_mtime < cutoff)
