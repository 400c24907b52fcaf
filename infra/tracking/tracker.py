"""The tracker, which calls each sink from a background thread, so that no sink can slow a run or end it."""

import contextvars
import queue
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property

from pawl.components.config.schema import Recipe
from pawl.components.errors import RunStoppedError, brief
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.tracking.base import RunStatus, Sink, StepReport

_BACKLOG = 1000


def build_sinks(recipe: Recipe, directory: RunDirectory, artifacts: bool = False) -> Iterator[Sink]:
    """Yield the recipe's sinks. Libraries are imported here, and not in a sink's thread, where that can deadlock."""
    from pawl.infra.tracking.mlflow_sink import MlflowSink

    yield (mlflow := MlflowSink(recipe, directory))
    if artifacts:
        from pawl.infra.tracking.prefect_sink import PrefectSink

        yield PrefectSink(directory, mlflow.link)
    if recipe.logging.tensorboard:
        from pawl.infra.tracking.tensorboard_sink import TensorBoardSink

        yield TensorBoardSink(directory.path / "tensorboard")
    if recipe.logging.wandb:
        from pawl.infra.tracking.wandb_sink import WandbSink

        yield WandbSink(recipe, directory)


class Tracker:
    """A sender of reports to sinks. It builds the sinks on first use, so that a run's start does not wait for them."""

    def __init__(self, sinks: Iterable[Sink], warn: Callable[[str], None], patience: float = 60) -> None:
        """`patience` is how many seconds the end of a run waits for the sinks to catch up."""
        self._sinks, self._warn, self._patience = sinks, warn, patience
        # Prefect's settings are in the context. Without them its client would start a server of its own.
        self._context = contextvars.copy_context()

    def __enter__(self) -> "Tracker":
        return self

    @cached_property
    def _threads(self) -> list["_SinkThread"]:
        threads = [_SinkThread(sink, self._warn, self._context.copy()) for sink in self._sinks]
        for thread in threads:
            thread.start()
        return threads

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stopped = kind is not None and (not issubclass(kind, Exception) or issubclass(kind, RunStoppedError))
        for thread in self._threads:
            thread.queue.put("FINISHED" if kind is None else "KILLED" if stopped else "FAILED")
        deadline = time.monotonic() + self._patience
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
            if thread.is_alive():
                thread.is_abandoned = True  # This keeps it from sending what a later start sends too.
                thread.warn_once("it does not answer")

    def log(self, report: StepReport) -> None:
        for thread in self._threads:
            if thread.queue.qsize() < _BACKLOG:
                thread.queue.put(report)
            else:
                thread.warn_once("it does not keep up")


class _SinkThread(threading.Thread):
    def __init__(self, sink: Sink, warn: Callable[[str], None], context: contextvars.Context) -> None:
        super().__init__(None, context.run, f"pawl-{sink.name}", [self._drain], daemon=True)
        self.queue: queue.Queue[StepReport | RunStatus] = queue.Queue()
        self.is_abandoned = False
        self._sink = sink
        self._warn = warn
        self._has_warned = False

    def _drain(self) -> None:
        is_open = self._attempt(self._sink.open)
        while isinstance(item := self.queue.get(), StepReport):
            # A sink that was down at the start is tried again, though not for each step of a backlog.
            is_open = is_open or (self.queue.empty() and self._attempt(self._sink.open))
            if is_open:
                self._attempt(self._sink.log, item)
        if is_open or self._attempt(self._sink.open):
            self._attempt(self._sink.close, item)

    def warn_once(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(f"{self._sink.name} is missing data, but the run and its metrics.jsonl go on: {reason}")

    def _attempt(self, action: Callable[..., None], *args: object) -> bool:
        if self.is_abandoned:
            return False
        try:
            action(*args)
        except Exception as error:
            self.warn_once(brief(error))
            return False
        return True
