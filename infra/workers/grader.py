"""One grader, which also does the other work on samples that needs no model."""

import contextlib
import threading
from functools import partial

from pawl.components.environments.failures import Outcome, outcomes_of
from pawl.components.environments.grader import Grader
from pawl.components.handles import Batch
from pawl.components.recipe.algorithms import CriticFreeSettings
from pawl.components.recipe.data_rules import needs_gpu_graders, ungraded_datasets
from pawl.components.selection import has_signal, selection_figures
from pawl.components.storage.files import write_lines
from pawl.components.summary import (
    Summary,
    age_figures,
    rollout_row,
    summarise_training,
    summarise_validation,
    with_rewards_of_graded,
)
from pawl.infra.workers.setup import WorkerSetup


class GraderWorker:
    def __init__(self, rank: int, size: int, setup: WorkerSetup) -> None:
        self._share = slice(rank, None, size)
        self._recipe = setup.recipe
        self._directory = setup.run_directory()
        self._reward_code = setup.reward_code
        self._idle = [self._new_grader()]
        # Batches that are graded at once have processes of their own, but take turns on one reward model.
        self._turn = threading.Lock() if needs_gpu_graders(setup.recipe) else contextlib.nullcontext()

    def score(self, entry: str, batch: Batch) -> list[Outcome]:
        groups = self._directory.journal.read(batch, batch.group_ids[self._share])
        with self._turn:
            grader = self._take_grader()
            try:
                notes = grader.annotate(groups)
            finally:
                self._idle.append(grader)
        self._directory.journal.write_annotations(entry, groups, notes)
        return outcomes_of(groups, notes)

    def summarise(self, batch: Batch, held_out: bool) -> Summary:
        """Also writes the batch's file of rollouts."""
        groups = self._directory.journal.read(batch)
        rows = (rollout_row(group, sample) for group in groups for sample in group.samples)
        write_lines(self._directory.rollouts_file(batch.step, held_out), rows)
        self._directory.checksums.record([self._directory.rollouts_file(batch.step, held_out)])
        recipe = self._recipe
        of_training = partial(summarise_training, num_examples=recipe.logging.sample_rollouts)
        summary = with_rewards_of_graded(
            summarise_validation if held_out else of_training, groups, ungraded_datasets(recipe)
        )
        if recipe.rollout.max_age and recipe.mode == "train" and not held_out:
            summary.metrics.update(age_figures(groups, batch.step))
        return summary

    def with_signal(self, batch: Batch) -> list[int]:
        """The ids of the groups that dynamic sampling may keep."""
        algorithm = self._recipe.algorithm
        per_component = isinstance(algorithm, CriticFreeSettings) and algorithm.advantage.per_component
        return [group.id for group in self._directory.journal.read(batch) if has_signal(group, per_component)]

    def select(self, entry: str, rounds: list[Batch], group_ids: tuple[int, ...]) -> dict[str, float]:
        """Copies these groups, with their grades, into one entry. Returns the figures of all the rounds."""
        sampled = [group for batch in rounds for group in self._directory.journal.read(batch)]
        wanted = set(group_ids)
        chosen = [group for group in sampled if group.id in wanted]
        for group in chosen:
            self._directory.journal.write_group(entry, group)
        return selection_figures(sampled, chosen)

    def _take_grader(self) -> Grader:
        try:
            return self._idle.pop()
        except IndexError:
            return self._new_grader()

    def _new_grader(self) -> Grader:
        grader = Grader(self._recipe)
        grader.require_code(self._reward_code)
        return grader
