"""Apply a step's updates."""

from pawl.components.handles import PackedBatch, Progress, RunHandle, TrainedStep
from pawl.components.storage.journal import StepRecord
from pawl.components.summary import prefixed
from pawl.components.update_figures import update_figures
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
        pools.trainer_at = None
        pools.engine_is_current &= not plan
        results = pools.on_learners(TrainerWorker.train, packed, session.recipe_at(batch.step))
        if record is None:
            metrics = session.journal.figures(batch) | prefixed("train", update_figures(plan, results))
            trained = TrainedStep(batch, Progress(batch.step, max(batch.group_ids) + 1), metrics)
            record = StepRecord(trained, [update for update, _ in plan])
            session.journal.record_trained(record)
            if skipped := trained.metrics.get("train/skipped_updates"):
                session.tell(f"Step {batch.step}: skipped {skipped} of {len(plan)} updates for a non-finite gradient.")
        pools.trainer_at = record.trained.progress
    return record.trained
