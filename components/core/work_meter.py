"""Counts of the samples that a worker has got through in its present call, from which the driver draws bars.

Each worker writes its counts to small files in the run directory. Their folder exists only while a display reads it.
"""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import ClassVar, TypeVar

FOLDER_NAME = ".progress"
_SECONDS_BETWEEN_WRITES = 0.25
Item = TypeVar("Item")


class Meter:
    """One kind of work. It writes nothing in a process that has not called `report_to`."""

    _prefix: ClassVar[str | None] = None

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self._done, self._total, self._due_at = 0, 0, 0.0

    @classmethod
    def report_to(cls, run_dir: Path) -> None:
        cls._prefix = os.fspath(run_dir / FOLDER_NAME / uuid.uuid4().hex)

    def begin(self, total: int) -> None:
        self._due_at = 0.0
        self.set(0, total)

    def advance(self, count: int) -> None:
        self.set(self._done + count, self._total)

    def set(self, done: int, total: int) -> None:
        self._done, self._total = min(done, total), total
        if self._prefix and (time.monotonic() > self._due_at or done == total):
            self._due_at = time.monotonic() + _SECONDS_BETWEEN_WRITES
            with suppress(OSError):  # Nobody is watching. The file is not emptied first, so no reader finds it blank.
                descriptor = os.open(f"{self._prefix}.{self.kind}", os.O_WRONLY | os.O_CREAT, 0o666)
                with os.fdopen(descriptor, "wb") as file:
                    file.write(b"%12d %12d" % (self._done, total))

    def counting(self, batches: Sequence[Sequence[Item]]) -> Iterator[Sequence[Item]]:
        """Yield the batches, and count the items of each once the next is asked for."""
        self.begin(sum(map(len, batches)))
        for batch in batches:
            yield batch
            self.advance(len(batch))

    def read(self, run_dir: Path) -> tuple[int, int]:
        """Return the samples done and due, over all workers."""
        counts = [(0, 0)]
        for path in (run_dir / FOLDER_NAME).glob(f"*.{self.kind}"):
            with suppress(OSError, ValueError):  # The file is just being made or removed.
                done, total = map(int, path.read_bytes().split())
                counts.append((done, total))
        return sum(done for done, _ in counts), sum(total for _, total in counts)


SAMPLED, GRADED, COMPUTED = Meter("sampled"), Meter("graded"), Meter("computed")
