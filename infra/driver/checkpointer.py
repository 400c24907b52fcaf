"""Starts, awaits and prunes checkpoints. The trainer and the critic write the files in the background."""

from pawl.components.core.handles import Progress
from pawl.components.runs.retention import prune_checkpoints
from pawl.infra.driver.context import RunContext
from pawl.infra.pools.pool import Pool
from pawl.infra.workers.trainer import TrainerWorker


class Checkpointer:
    def __init__(self, context: RunContext, learners: list[Pool[TrainerWorker]]) -> None:
        self.longest_save_seconds = 0.0
        self._directory, self._learners, self._settings = context.directory, learners, context.recipe.checkpoint
        self._newest_step = 0  # The step of the newest checkpoint that was begun or loaded.
        self._pruned_at: list[int] = []

    def mark_loaded(self, step: int) -> None:
        self._newest_step = step

    def begin(self, progress: Progress, force: bool = False) -> None:
        """Start saving in the background, unless this step has been saved or loaded already."""
        if force or progress.step > self._newest_step:
            first_part, parts = 0, sum(map(len, self._learners))
            for pool in self._learners:
                pool.call(TrainerWorker.begin_saving, progress, first_part, parts)
                first_part += len(pool)
            self._newest_step = progress.step

    def check(self, wait: bool = False) -> None:
        """Raise the error of a background save that failed, such as a full disk."""
        for pool in self._learners:
            self.longest_save_seconds = max(self.longest_save_seconds, *pool.call(TrainerWorker.check_saving, wait))

    def save_now(self, progress: Progress, finished_step: int) -> None:
        """Save a checkpoint, wait until it is written, and prune the older ones."""
        self.begin(progress)
        self.check(wait=True)
        self.prune(finished_step)

    def prune(self, finished_step: int) -> None:
        """Delete old checkpoints. A newer one replaces them only when it is complete and its step is finished."""
        newest = [step for step in self._directory.checkpoints.steps() if step <= finished_step][-1:]
        if newest != self._pruned_at:
            self._learners[0].offload(prune_checkpoints, self._directory, self._settings, finished_step)
            self._pruned_at = newest
