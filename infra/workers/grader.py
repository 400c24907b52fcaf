"""The worker that grades samples. It also summarises and filters batches, which needs no model."""

import contextlib
import threading
from functools import partial

from pawl.components.config.derived import environments, needs_gpu_graders, ungraded_datasets
from pawl.components.core.files import write_lines
from pawl.components.core.handles import Batch
from pawl.components.metrics.sample_scores import correct_components
from pawl.components.metrics.summary import (
    Summary,
    age_metrics,
    has_signal,
    rollout_row,
    selection_metrics,
    summarise_training,
    summarise_validation,
    usual_version,
    validation_rows,
    with_rewards_of_graded,
    with_versions,
)
from pawl.components.models.files import load_tokenizer
from pawl.components.rewards.failures import GradingCounts, is_settled_otherwise, outcomes_of
from pawl.components.rewards.grader import Grader
from pawl.infra.workers.setup import WorkerSetup


class GraderWorker:
    def __init__(self, rank: int, size: int, setup: WorkerSetup) -> None:
        self._shard = slice(rank, None, size)
        self._recipe, self._reward_code, self._directory = setup.recipe, setup.reward_code, setup.run_directory()
        self._journal = self._directory.journal
        self._tokenizer = load_tokenizer(setup.model.tokenizer_files, setup.recipe.model)
        self._idle = [self._new_grader()]
        # Concurrent batches each get their own grading processes, but take turns on a reward model.
        self._turn = threading.Lock() if needs_gpu_graders(setup.recipe) else contextlib.nullcontext()

    def score(self, entry: str, batch: Batch) -> list[GradingCounts]:
        groups = self._journal.read(batch, batch.group_ids[self._shard], with_routes=False)
        with self._turn:
            try:
                grader = self._idle.pop()
            except IndexError:
                grader = self._new_grader()
            try:
                notes = grader.annotate(groups)
            finally:
                self._idle.append(grader)
        self._journal.write_annotations(entry, groups, notes)
        return outcomes_of(groups, notes)

    def has_other_rule(self, batch: Batch) -> bool:
        """Return whether the batch's failed gradings were handled by a different `on_error` rule than the recipe's."""
        settings, groups = environments(self._recipe), self._journal.read(batch, with_routes=False)
        return any(is_settled_otherwise(group, settings[group.prompt.source].on_error) for group in groups)

    def summarise(self, batch: Batch, held_out: bool) -> Summary:
        """Write the batch's rollouts file, and return its metrics, histograms and examples."""
        groups = self._journal.read(batch, with_routes=False)
        recipe, correct = self._recipe, correct_components(self._recipe)
        if held_out:
            rows = validation_rows(groups, correct, ungraded_datasets(recipe))
        else:
            rows = [rollout_row(group, sample) for group in groups for sample in group.samples]
        rows = with_versions(rows, groups, usual_version(batch.step, held_out))
        write_lines(self._directory.rollouts_file(batch.step, held_out), rows)
        self._directory.checksums.record([self._directory.rollouts_file(batch.step, held_out)])
        of_validation = partial(summarise_validation, correct=correct)
        of_training = partial(summarise_training, num_examples=recipe.logging.sample_rollouts)
        summary = with_rewards_of_graded(of_validation if held_out else of_training, groups, ungraded_datasets(recipe))
        if recipe.rollout.max_age and recipe.mode == "train" and not held_out:
            summary.metrics.update(age_metrics(groups, batch.step))
        return summary

    def groups_with_signal(self, batch: Batch) -> list[int]:
        """Return the ids of the groups that dynamic sampling may keep."""
        advantage = self._recipe.group_advantage
        per_component = bool(advantage and advantage.per_component)
        return [group.id for group in self._journal.read(batch, with_routes=False) if has_signal(group, per_component)]

    def select(self, entry: str, rounds: list[Batch], group_ids: tuple[int, ...]) -> dict[str, float]:
        """Copy the chosen groups and their grades into one entry, and return the metrics of all the rounds."""
        sampled = [group for batch in rounds for group in self._journal.read(batch, with_routes=False)]
        wanted = set(group_ids)
        for batch in rounds:
            for group_id in wanted.intersection(batch.group_ids):  # One at a time, since routes are large.
                self._journal.write_group(entry, *self._journal.read(batch, [group_id]))
        return selection_metrics(sampled, [group for group in sampled if group.id in wanted])

    def _new_grader(self) -> Grader:
        grader = Grader(self._recipe, self._tokenizer)
        grader.require_code(self._reward_code)
        return grader
