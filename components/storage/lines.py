"""A JSONL file that grows a line at a time. A line that a dying process left unfinished does not count."""

import json
import os
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError


class Lines:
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
