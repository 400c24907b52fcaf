"""The time and peak memory of each stage of the current step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pawl.components.handles import Metrics
from pawl.components.summary import prefixed
from pawl.infra.pool import Pool

# Where NeMo RL has a name for a stage's time, that name is used.
_TIMING_NAMES = {
    "sync_weights": "prepare_for_generation/total",
    "generate": "generation",
    "logprob": "policy_and_reference_logprobs",
    "train": "policy_training",
}


class Meter:
    def __init__(self) -> None:
        self.restart()

    def restart(self) -> None:
        self._began = time.perf_counter()
        self._seconds: dict[str, float] = {}
        self._peak_gb: dict[str, float] = {}

    @contextmanager
    def stage(self, name: str, pool: Pool[Any]) -> Iterator[None]:
        pool.take_peak()
        began = time.perf_counter()
        yield
        timing = _TIMING_NAMES.get(name, name)
        self._seconds[timing] = self._seconds.get(timing, 0.0) + time.perf_counter() - began
        self._peak_gb[name] = max(self._peak_gb.get(name, 0.0), pool.take_peak() / 1e9)

    def take(self) -> tuple[Metrics, Metrics]:
        """Times and peaks since the last call. One step's time begins where the last one's ended."""
        seconds = self._seconds | {"total_step_time": time.perf_counter() - self._began}
        taken = prefixed("timing/train", seconds), prefixed("memory/peak_gb", self._peak_gb)
        self.restart()
        return taken
