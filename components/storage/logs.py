"""A run's append-only JSONL files: its metrics, and the checksums of its files."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pawl.components.core import files
from pawl.components.core.handles import Metrics
from pawl.components.errors import InputError


class Lines:
    """A JSONL file. A last line that a dying process left unfinished is ignored."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in self._whole_lines().splitlines()]
        except ValueError:
            raise InputError(f"{self.path} is damaged: it has a line that is not JSON") from None

    def drop_torn_line(self) -> None:
        if self.path.exists() and (size := len(self._whole_lines())) < self.path.stat().st_size:
            os.truncate(self.path, size)

    def add(self, row: dict[str, Any]) -> None:
        with self.path.open("a") as stream:
            stream.write(json.dumps(row, allow_nan=False) + "\n")
            stream.flush()
            os.fsync(stream.fileno())

    def _whole_lines(self) -> bytes:
        content = self.path.read_bytes() if self.path.exists() else b""
        return content[: content.rfind(b"\n") + 1]


class MetricsLog(Lines):
    """`metrics.jsonl`: exactly one line for each finished step."""

    def last_step(self) -> int:
        """Return the last finished step, or -1 if there is none."""
        lines = self.read()
        return lines[-1]["step"] if lines else -1

    def through(self, step: int) -> list[dict[str, Any]]:
        return [line for line in self.read() if line["step"] <= step]

    def append(self, step: int, metrics: Metrics) -> None:
        self.add({"step": step, **dict(sorted(metrics.items()))})


class Checksums(Lines):
    """`checksums.jsonl`: hashes of the files that cannot hold their own checksum. A path's last line counts."""

    def record(self, paths: Iterable[Path]) -> None:
        for path in paths:
            self.add({"path": self._name(path), "sha256": files.hash_file(path)})

    def forget(self, paths: Iterable[Path]) -> None:
        """Stop checking these files. Call this before changing or removing them on purpose."""
        for path in paths:
            self.add({"path": self._name(path), "sha256": None})

    def current(self) -> dict[str, str]:
        latest = {line["path"]: line["sha256"] for line in self.read()}
        return {name: digest for name, digest in latest.items() if digest}

    def has_recorded(self, path: Path) -> bool:
        """Return whether the file matches any hash that Pawl has ever recorded for its path."""
        earlier = {line["sha256"] for line in self.read() if line["path"] == self._name(path)}
        return bool(earlier) and files.hash_file(path) in earlier

    def find_errors(self, *folders: Path) -> Iterator[str]:
        """Describe each missing or altered file in these folders, or in the whole run if none is given."""
        starts = tuple(f"{self._name(folder)}/" for folder in folders) or ""
        for name, digest in self.current().items():
            if name.startswith(starts) and (error := file_error(self.path.parent / name, digest)):
                yield error

    def _name(self, path: Path) -> str:
        return path.relative_to(self.path.parent).as_posix()


def file_error(path: Path, sha256: str) -> str | None:
    if not path.is_file():
        return f"{path} is missing"
    return None if files.hash_file(path) == sha256 else f"{path} does not match its hash"
