"""Turn rewards into per-token advantages, on the trainer's device."""

from pawl.components.handles import Batch, RunHandle
from pawl.components.summary import prefixed
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def advantage(run: RunHandle, batch: Batch) -> Batch:
    session = Session.of(run)
    maths = session.recipe.algorithm, session.inputs.algorithm.own_code
    entry = session.journal.entry(batch.step, "advantage", batch.entries, maths)
    with session.meter.stage("advantage", session.pools.trainer_pool):
        if session.journal.result(entry) is None:
            if session.recipe.mode == "train":  # New advantages lead to new weights.
                session.journal.forget_after(batch.step)
            figures = session.pools.trainers().call_first(TrainerWorker.advantage, entry, batch)
            session.journal.finish(entry, batch, prefixed("train", figures))
    return batch.extended(entry)
