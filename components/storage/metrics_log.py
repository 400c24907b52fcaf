"""`metrics.jsonl`: exactly one line for each finished step."""

from typing import Any

from pawl.components.handles import Metrics
from pawl.components.storage.lines import Lines


class MetricsLog(Lines):
    def last_step(self) -> int:
        """The last finished step, or -1."""
        lines = self.read()
        return lines[-1]["step"] if lines else -1

    def through(self, step: int) -> list[dict[str, Any]]:
        return [line for line in self.read() if line["step"] <= step]

    def append(self, step: int, metrics: Metrics) -> None:
        self.add({"step": step, **dict(sorted(metrics.items()))})
