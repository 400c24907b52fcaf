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
    session, batch = Session.of(run), packed.batch
    with session.meter.stage("train", session.pools.trainer_pool):
        by_rank = session.pools.trainers().call(TrainerWorker.train, packed)
    if replayed := session.journal.trained(batch.step):
        return replayed.trained
    plan = session.journal.plan(packed)
    trained = TrainedStep(batch, Progress(batch.step, max(batch.group_ids) + 1), _metrics(plan, by_rank))
    if skipped := trained.metrics["train/skipped_updates"]:
        session.tell(f"Step {batch.step}: {skipped} of {len(plan)} updates had a non-finite gradient and were skipped.")
    session.journal.record_trained(StepRecord(trained, [update for update, _ in plan]))
    return trained


def _metrics(plan: Plan, by_rank: list[list[UpdateResult]]) -> Metrics:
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
