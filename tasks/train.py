"""Apply a step's updates."""

from pawl.components.handles import PackedBatch, RunHandle, TrainedStep
from pawl.infra.session import Session
from pawl.infra.workers import bookkeeping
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
    with session.meter.stage("train", pools.trainer_pool):
        pools.trainer_at = None
        results = pools.on_learners(TrainerWorker.train, packed, session.recipe_at(batch.step))
        updates = sum(len(by_rank[0]) for by_rank in results)
        pools.engine_is_current &= not updates
        if record:
            trained = record.trained
        else:
            trained = pools.trainer_pool.call_first(bookkeeping.record_step, session.journal, packed, results)
            if skipped := trained.metrics.get("train/skipped_updates"):
                session.tell(f"Step {batch.step}: skipped {skipped} of {updates} updates for a non-finite gradient.")
        pools.trainer_at = trained.progress
    return trained
