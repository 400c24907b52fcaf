"""Split a batch into updates, and each update into microbatches for each rank."""

from pawl.components.handles import Batch, PackedBatch, Progress, RunHandle
from pawl.infra.session import Session
from pawl.infra.workers import bookkeeping
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def pack(run: RunHandle, batch: Batch) -> PackedBatch:
    session = Session.of(run)
    journal, learners, recipe = session.journal, session.pools.learners, session.recipe_at(batch.step)
    train = session.recipe.train
    layout = train.microbatch_tokens, train.packing, train.backend, [len(pool) for pool in learners]
    maths = recipe.mode, recipe.train, recipe.algorithm
    packed = PackedBatch(batch, journal.entry(batch.step, "pack", batch.entries, maths, layout))
    with session.meter.stage("pack", session.pools.trainer_pool):
        if journal.result(packed.entry) is None:
            total_steps = session.inputs.total_steps(Progress(batch.step - 1, min(batch.group_ids)))
            replayed = journal.trained(batch.step)
            arguments = batch, recipe, total_steps, replayed.updates if replayed else None
            plans = [pool.submit(0, TrainerWorker.pack, *arguments) for pool in learners]
            learners[0].call_first(bookkeeping.write_plan, journal, packed, *plans)
    return packed
