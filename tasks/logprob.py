"""Ask every model that the algorithm names for its logprobs, or values, of the trained tokens."""

from collections import defaultdict
from dataclasses import replace

from pawl.components.handles import Batch, RunHandle
from pawl.components.trainers.base import LogprobQuery
from pawl.infra.pool import Pool
from pawl.infra.session import Session
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage


@stage
def logprob(run: RunHandle, batch: Batch) -> Batch:
    session = Session.of(run)
    pools, by_pool = session.pools, defaultdict[Pool[TrainerWorker], dict[str, LogprobQuery]](dict)
    for column, query in session.algorithm.queries.items():
        is_apart = query.model == "critic" and pools.critic_pool in pools.learners
        by_pool[pools.critic_pool if is_apart else pools.trainer_pool][column] = query
    samples = replace(batch, entries=batch.entries[:1])  # Without their rewards, so that others leave it valid.
    critic = session.recipe.critic and (session.recipe.critic.kind, session.critic_origin)
    with session.meter.stage("logprob", pools.trainer_pool):
        for pool, queries in by_pool.items():
            entry = session.journal.entry(batch.step, "logprob", samples.entries, queries, critic)
            if session.journal.result(entry) is None:
                session.stop.check()
                pools.holding(pool).call(TrainerWorker.logprob, entry, samples, queries)
                session.journal.finish(entry, samples)
            batch = batch.extended(entry)
    return replace(batch)  # A new object, which Prefect's graph shows as an edge.
