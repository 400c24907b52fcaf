"""`metrics.jsonl`: exactly one line for each finished step."""

import json
import os
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.handles import Metrics


class MetricsLog:
    def __init__(self, path: Path) -> None:
        self.path = path

    def read(self) -> list[dict[str, Any]]:
        try:
            return [json.loads(line) for line in self._whole_lines().splitlines()]
        except ValueError:
            raise InputError(f"{self.path} is damaged: it has a line that is not JSON") from None

    def reopen(self) -> int:
        """Drop a line that a dying process left unfinished. Returns the last finished step, or -1."""
        if self.path.exists():
            os.truncate(self.path, len(self._whole_lines()))
        lines = self.read()
        return lines[-1]["step"] if lines else -1

    def append(self, step: int, metrics: Metrics) -> None:
        with self.path.open("a") as stream:
            stream.write(json.dumps({"step": step, **dict(sorted(metrics.items()))}, allow_nan=False) + "\n")
            stream.flush()
            os.fsync(stream.fileno())

    def _whole_lines(self) -> bytes:
        content = self.path.read_bytes() if self.path.exists() else b""
        return content[: content.rfind(b"\n") + 1]
