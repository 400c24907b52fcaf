"""Apply a step's updates."""

from pawl.components.handles import Metrics, PackedBatch, Progress, RunHandle, TrainedStep
from pawl.components.losses.tally import Tally
from pawl.components.records import Plan
from pawl.components.storage.journal import StepRecord
from pawl.components.summary import prefixed
from pawl.components.trainers.base import UpdateResult
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def train(run: RunHandle, packed: PackedBatch) -> TrainedStep:
    """Also replays a journalled step, unless the trainer has been through it."""
    session, batch = Session.of(run), packed.batch
    pools, record = session.pools, session.journal.trained(batch.step)
    if record and pools.trainer_at == record.trained.progress:
        return record.trained
    session.stop.check()
    plan = session.journal.plan(packed)
    with session.meter.stage("train", pools.trainer_pool):
        trainers, pools.trainer_at = pools.trainers(), None
        pools.engine_is_current &= not plan
        by_rank = trainers.call(TrainerWorker.train, packed, session.recipe_at(batch.step))
        if record is None:
            trained = TrainedStep(batch, Progress(batch.step, max(batch.group_ids) + 1), _metrics(plan, by_rank))
            record = StepRecord(trained, [update for update, _ in plan])
            session.journal.record_trained(record)
            if skipped := trained.metrics.get("train/skipped_updates"):
                session.tell(f"Step {batch.step}: skipped {skipped} of {len(plan)} updates for a non-finite gradient.")
        pools.trainer_at = record.trained.progress
    return record.trained


def _metrics(plan: Plan, by_rank: list[list[UpdateResult]]) -> Metrics:
    if not plan:
        return {}
    tally, updates = Tally(), by_rank[0]
    for results in by_rank:
        for result in results:
            tally.add(result.tally)
    figures = {
        "loss": tally.loss / len(updates),
        "grad_norm": sum(update.grad_norm for update in updates) / len(updates),
        "lr": plan[-1][0].lr,
        "updates": sum(update.applied for update in updates),
        "skipped_updates": sum(not update.applied for update in updates),
        "computed_samples": sum(layout.computed_samples for _, layout in plan),
        "computed_tokens": sum(layout.computed_tokens for _, layout in plan),
    }
    return prefixed("train", tally.metrics() | figures)
