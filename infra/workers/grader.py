"""One grader, which also does the other work on samples that needs no model."""

from pawl.components.environments.base import Attempt
from pawl.components.environments.grader import Grader
from pawl.components.handles import Batch
from pawl.components.records import Annotation, samples_of
from pawl.components.storage.files import write_lines
from pawl.components.summary import Summary, rollout_row, summarise_training, summarise_validation
from pawl.infra.workers.setup import WorkerSetup


class GraderWorker:
    def __init__(self, rank: int, size: int, setup: WorkerSetup) -> None:
        self._share = slice(rank, None, size)
        self._recipe = setup.recipe
        self._directory = setup.run_directory()
        self._grader = Grader(setup.recipe)

    def score(self, entry: str, batch: Batch) -> tuple[int, list[str]]:
        """Returns how many samples it graded, and the errors of the gradings that failed."""
        groups = self._directory.journal.read(batch, batch.group_ids[self._share])
        attempts = [Attempt(g.prompt.text, sample.completion, g.prompt.row) for g in groups for sample in g.samples]
        grades = self._grader.grade(attempts)
        exclude = self._recipe.environment.on_error == "exclude"
        notes = {
            sample.id: Annotation(grade=grade, weight=0.0 if grade.error and exclude else None)
            for sample, grade in zip(samples_of(groups), grades, strict=True)
        }
        self._directory.journal.write_annotations(entry, groups, notes)
        return len(grades), [grade.error for grade in grades if grade.error]

    def summarise(self, batch: Batch, held_out: bool) -> Summary:
        """Also writes the batch's file of rollouts."""
        groups = self._directory.journal.read(batch)
        rows = (rollout_row(group, sample) for group in groups for sample in group.samples)
        write_lines(self._directory.rollouts_file(batch.step, held_out), rows)
        if held_out:
            return summarise_validation(groups)
        return summarise_training(groups, self._recipe.logging.sample_rollouts)
