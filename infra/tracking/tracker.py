"""Feeds the sinks from background threads, so that none of them can slow a run or end it."""

import contextvars
import importlib.util
import queue
import threading
import time
from collections.abc import Callable, Sequence

from pawl.components.errors import InputError, RunStoppedError, brief
from pawl.components.recipe.schema import LoggingSettings, Recipe
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.tracking.base import Outcome, Sink, StepReport

_BACKLOG = 1000
_EXTRAS = ("tensorboard", "wandb")


def require_sink_packages(settings: LoggingSettings) -> None:
    for name in _EXTRAS:
        if getattr(settings, name) and importlib.util.find_spec(name) is None:
            raise InputError(f"logging.{name} needs a package that is not installed: pip install {name}")


def build_sinks(recipe: Recipe, directory: RunDirectory, artifacts: bool = False) -> list[Sink]:
    """Imports the libraries here and not in the sinks' threads, where imports can deadlock with the driver's."""
    from pawl.infra.tracking.mlflow_sink import MlflowSink

    mlflow = MlflowSink(recipe, directory)
    sinks: list[Sink] = [mlflow]
    if artifacts:
        from pawl.infra.tracking.prefect_sink import PrefectSink

        sinks.append(PrefectSink(mlflow.link))
    if recipe.logging.tensorboard:
        from pawl.infra.tracking.tensorboard_sink import TensorBoardSink

        sinks.append(TensorBoardSink(directory.path / "tensorboard"))
    if recipe.logging.wandb:
        from pawl.infra.tracking.wandb_sink import WandbSink

        sinks.append(WandbSink(recipe, directory))
    return sinks


class Tracker:
    def __init__(self, sinks: Sequence[Sink], warn: Callable[[str], None], patience: float = 60) -> None:
        """`patience` is how many seconds the end of a run waits for the sinks to catch up."""
        self._feeds = [_Feed(sink, warn) for sink in sinks]
        self._patience = patience

    def __enter__(self) -> "Tracker":
        for feed in self._feeds:
            feed.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        stopped = kind is not None and (not issubclass(kind, Exception) or issubclass(kind, RunStoppedError))
        for feed in self._feeds:
            feed.queue.put("FINISHED" if kind is None else "KILLED" if stopped else "FAILED")
        deadline = time.monotonic() + self._patience
        for feed in self._feeds:
            feed.join(max(deadline - time.monotonic(), 0))
            if feed.is_alive():
                feed.is_abandoned = True  # So that it does not send what a later start sends too.
                feed.complain("it does not answer")

    def log(self, report: StepReport) -> None:
        for feed in self._feeds:
            if feed.queue.qsize() < _BACKLOG:
                feed.queue.put(report)
            else:
                feed.complain("it does not keep up")


class _Feed(threading.Thread):
    def __init__(self, sink: Sink, warn: Callable[[str], None]) -> None:
        # Prefect's settings are in the context. Without them its client would start a server of its own.
        super().__init__(None, contextvars.copy_context().run, f"pawl-{sink.name}", [self._drain], daemon=True)
        self.queue: queue.Queue[StepReport | Outcome] = queue.Queue()
        self.is_abandoned = False
        self._sink = sink
        self._warn = warn
        self._complained = False

    def _drain(self) -> None:
        is_open = self._attempt(self._sink.open)
        while isinstance(item := self.queue.get(), StepReport):
            # A tracker that was down at the start is tried again, though not for each step of a backlog.
            is_open = is_open or (self.queue.empty() and self._attempt(self._sink.open))
            if is_open:
                self._attempt(self._sink.log, item)
        if is_open or self._attempt(self._sink.open):
            self._attempt(self._sink.close, item)

    def complain(self, reason: str) -> None:
        if not self._complained:
            self._complained = True
            self._warn(f"{self._sink.name} is missing data, but the run and its metrics.jsonl go on: {reason}")

    def _attempt(self, action: Callable[..., None], *args: object) -> bool:
        if self.is_abandoned:
            return False
        try:
            action(*args)
        except Exception as error:
            self.complain(brief(error))
            return False
        return True
