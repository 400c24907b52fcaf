"""Ask every model that the algorithm names for its logprobs of the sampled tokens."""

from dataclasses import replace

from pawl.components.handles import Batch, RunHandle
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def logprob(run: RunHandle, batch: Batch) -> Batch:
    session = Session.of(run)
    with session.meter.stage("logprob", session.pools.trainer_pool):
        if not session.algorithm.queries:
            return replace(batch)
        samples = replace(batch, entries=batch.entries[:1])  # Without their rewards, so that others leave it valid.
        entry = session.journal.entry(batch.step, "logprob", samples.entries, session.algorithm.queries)
        if session.journal.result(entry) is None:
            session.stop.check()
            session.pools.trainers().call(TrainerWorker.logprob, entry, samples)
            session.journal.finish(entry, samples)
    return batch.extended(entry)
