"""Work on the run directory that grows with the batch. Any worker can do it, so the driver does not."""

from collections.abc import Sequence

from pawl.components.handles import PackedBatch, Progress, TrainedStep
from pawl.components.recipe.schema import CheckpointSettings
from pawl.components.records import Plan
from pawl.components.storage.journal import Journal, StepRecord
from pawl.components.storage.retention import prune_checkpoints
from pawl.components.storage.run_directory import RunDirectory
from pawl.components.summary import prefixed
from pawl.components.trainers.base import UpdateResult
from pawl.components.update_figures import update_figures


def write_plan(_: object, journal: Journal, packed: PackedBatch, *by_pool: Plan) -> None:
    journal.write_plan(packed, [item for plan in by_pool for item in plan])


def record_step(
    _: object, journal: Journal, packed: PackedBatch, results: Sequence[Sequence[Sequence[UpdateResult]]]
) -> TrainedStep:
    """From here on the step is immutable. `results` are by pool, rank and update."""
    batch, plan = packed.batch, journal.plan(packed)
    metrics = journal.figures(batch) | prefixed("train", update_figures(plan, results))
    trained = TrainedStep(batch, Progress(batch.step, batch.next_draw or max(batch.group_ids) + 1), metrics)
    journal.record_trained(StepRecord(trained, [update for update, _ in plan]))
    return trained


def prune(_: object, directory: RunDirectory, settings: CheckpointSettings, finished_step: int) -> None:
    prune_checkpoints(directory, settings, finished_step)


def take_over(_: object, journal: Journal, source: str, entry: str, group_ids: Sequence[int]) -> None:
    journal.take_over(source, entry, group_ids)


def forget_ahead(_: object, journal: Journal, before_draw: int) -> None:
    journal.forget_ahead(before_draw)
