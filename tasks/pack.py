"""Split a batch into updates, and each update into microbatches for each rank."""

from pawl.components.handles import Batch, PackedBatch, RunHandle
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def pack(run: RunHandle, batch: Batch) -> PackedBatch:
    session = Session.of(run)
    journal, trainers, recipe = session.journal, session.pools.trainer_pool, session.recipe_at(batch.step)
    layout = session.recipe.train.microbatch_tokens, len(trainers)
    entry = journal.entry(batch.step, "pack", batch.entries, recipe.mode, recipe.train, layout)
    with session.meter.stage("pack", trainers):
        if journal.result(entry) is None:
            replayed = journal.trained(batch.step)
            plan = trainers.call_first(TrainerWorker.pack, batch, recipe, replayed.updates if replayed else None)
            journal.finish(entry, batch, {"plan": plan})
    return PackedBatch(batch, entry)
