"""The live side of a run. Tasks are given a handle, and look its session up here."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import ClassVar

from pawl.components.algorithm import build_algorithm
from pawl.components.handles import Listener, Progress, RunHandle
from pawl.components.inputs import Inputs
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.meter import Meter
from pawl.infra.pools import Pools, open_pools
from pawl.infra.tracking.tracker import Tracker
from pawl.infra.workers.trainer import TrainerWorker


class Session:
    _open: ClassVar[dict[RunHandle, "Session"]] = {}
    pools: Pools

    def __init__(self, inputs: Inputs, directory: RunDirectory, tracker: Tracker, listener: Listener) -> None:
        self.inputs = inputs
        self.recipe = inputs.recipe
        self.algorithm = build_algorithm(inputs.recipe)
        self.directory = directory
        self.journal = directory.journal
        self.tracker = tracker
        self.tell = listener
        self.meter = Meter()
        self.origin = (directory.lineage() or {})["hashes"]  # Part of journal keys, in place of weights' bytes.
        self.total_steps: int = directory.state()["total_steps"]
        self.last_finished_step = directory.metrics.reopen()

    @classmethod
    def of(cls, run: RunHandle) -> "Session":
        return cls._open[run]

    @contextmanager
    def registered(self) -> Iterator[RunHandle]:
        run = RunHandle(str(self.directory.path))
        self._open[run] = self
        try:
            yield run
        finally:
            del self._open[run]

    @contextmanager
    def workers(self) -> Iterator[Progress]:
        """Start the pools and bring the trainer to the newest checkpoint. Yields where that leaves the run."""
        with open_pools(self.inputs, self.directory.path, self.tell) as self.pools:
            trainers, placement = self.pools.trainers(), self.pools.placement
            info = trainers.call_first(TrainerWorker.describe)
            self.tell(
                f"Workers: {len(trainers)} trainer, {len(placement.engines)} engine and {len(placement.graders)} "
                f"grader, on {info.device} in {info.precision}."
            )
            if info.slow_reason:
                self.tell(f"This model takes a slower path that shares no prefixes, because {info.slow_reason}.")
            progress = self.directory.recovery_point(self.last_finished_step)
            if progress.step:
                self.tell(f"Continuing from the checkpoint of step {progress.step}.")
                trainers.call(TrainerWorker.load, self.directory.checkpoints.path(progress.step))
            self.meter.restart()
            yield progress

    def validates(self, step: int) -> bool:
        due = step % self.recipe.validation.every == 0 or step == self.total_steps
        return due and self.inputs.validation is not None and step > self.last_finished_step

    def saves(self, step: int) -> bool:
        return step % self.recipe.checkpoint.every == 0 or step == self.total_steps
