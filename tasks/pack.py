"""Split a batch into updates, and each update into microbatches for each rank."""

from pawl.components.handles import Batch, PackedBatch, RunHandle
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def pack(run: RunHandle, batch: Batch) -> PackedBatch:
    session = Session.of(run)
    journal, trainers = session.journal, session.pools.trainer_pool
    entry = journal.entry(batch.step, "pack", batch.entries, session.recipe.train, len(trainers))
    with session.meter.stage("pack", trainers):
        if journal.result(entry) is None:
            replayed = journal.trained(batch.step)
            plan = trainers.call_first(TrainerWorker.pack, batch, replayed.updates if replayed else None)
            journal.finish(entry, {"plan": plan})
    return PackedBatch(batch, entry)
