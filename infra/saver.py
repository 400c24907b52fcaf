"""When checkpoints are taken and removed. The trainer and the critic write them in the background."""

from pawl.components.handles import Progress
from pawl.components.recipe.schema import CheckpointSettings
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.pool import Pool
from pawl.infra.workers import bookkeeping
from pawl.infra.workers.trainer import TrainerWorker


class Saver:
    def __init__(
        self, directory: RunDirectory, learners: list[Pool[TrainerWorker]], settings: CheckpointSettings
    ) -> None:
        self.newest_step = 0  # Of the checkpoints that have been begun or loaded.
        self.longest_seconds = 0.0
        self._directory = directory
        self._learners = learners
        self._settings = settings
        self._pruned_at: list[int] = []

    def begin(self, progress: Progress) -> None:
        if progress.step > self.newest_step:
            first_part, parts = 0, sum(map(len, self._learners))
            for pool in self._learners:
                pool.call(TrainerWorker.begin_saving, progress, first_part, parts)
                first_part += len(pool)
            self.newest_step = progress.step

    def check(self, wait: bool = False) -> None:
        """Raises the failure of a save, such as a full disk."""
        for pool in self._learners:
            self.longest_seconds = max(self.longest_seconds, *pool.call(TrainerWorker.check_saving, wait))

    def prune(self, finished_step: int) -> None:
        """A checkpoint counts once it is in place and its step has its line of metrics."""
        newest = [step for step in self._directory.checkpoints.steps() if step <= finished_step][-1:]
        if newest != self._pruned_at:
            self._learners[0].call_first(bookkeeping.prune, self._directory, self._settings, finished_step)
            self._pruned_at = newest
