"""Journal writes whose cost grows with the batch. The driver offloads them to a worker."""

from collections.abc import Sequence

from pawl.components.core.handles import PackedBatch, Progress, TrainedStep
from pawl.components.metrics.summary import prefixed
from pawl.components.metrics.update_metrics import update_metrics
from pawl.components.records import Plan
from pawl.components.storage.formats import StepRecord
from pawl.components.storage.journal import Journal
from pawl.components.trainers.base import UpdateResult


def write_plan(journal: Journal, packed: PackedBatch, *by_pool: Plan) -> None:
    """Journal the pools' plans as one. The driver offloads this and `record_step`, whose cost grows with the batch."""
    journal.write_plan(packed, [item for plan in by_pool for item in plan])


def record_step(journal: Journal, packed: PackedBatch, results: Sequence[list[list[UpdateResult]]]) -> TrainedStep:
    """Record a step as trained, which makes it immutable. `results` is indexed by pool, rank and update."""
    batch, plan = packed.batch, journal.plan(packed)
    metrics = journal.metrics(batch) | prefixed("train", update_metrics(plan, results))
    trained = TrainedStep(batch, Progress(batch.step, batch.next_draw or max(batch.group_ids) + 1), metrics)
    journal.record_trained(StepRecord(trained, [update for update, _ in plan]))
    return trained
