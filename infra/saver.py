"""When checkpoints are taken and removed. The trainers write them in the background."""

from pawl.components.handles import Progress
from pawl.components.recipe.schema import CheckpointSettings
from pawl.components.storage.retention import prune_checkpoints
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.pool import Pool
from pawl.infra.workers.trainer import TrainerWorker


class Saver:
    def __init__(self, directory: RunDirectory, trainers: Pool[TrainerWorker], settings: CheckpointSettings) -> None:
        self.newest_step = 0  # Of the checkpoints that have been begun or loaded.
        self.longest_seconds = 0.0
        self._directory = directory
        self._trainers = trainers
        self._settings = settings
        self._pruned_at: list[int] = []

    def begin(self, progress: Progress) -> None:
        if progress.step > self.newest_step:
            self._trainers.call(TrainerWorker.begin_saving, progress)
            self.newest_step = progress.step

    def check(self, wait: bool = False) -> None:
        """Raises the failure of a save, such as a full disk."""
        self.longest_seconds = max(self.longest_seconds, *self._trainers.call(TrainerWorker.check_saving, wait))

    def prune(self, finished_step: int) -> None:
        """A checkpoint counts once it is in place and its step has its line of metrics."""
        newest = [step for step in self._directory.checkpoints.steps() if step <= finished_step][-1:]
        if newest != self._pruned_at:
            prune_checkpoints(self._directory, self._settings, finished_step)
            self._pruned_at = newest
