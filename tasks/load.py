"""Tokenise the next rows of a fixed dataset."""

from collections import Counter
from typing import cast

from pawl.components.handles import Batch, Progress, RunHandle
from pawl.components.summary import prefixed
from pawl.infra.pool import Pool
from pawl.infra.session import Session
from pawl.infra.workers.rows import OfflineTrainerWorker
from pawl.tasks.stage import stage


@stage
def load(run: RunHandle, progress: Progress) -> Batch:
    session, step = Session.of(run), progress.step + 1
    recipe, journal, draws = session.recipe, session.journal, session.inputs.next_draws(progress)
    trainers = cast(Pool[OfflineTrainerWorker], session.pools.trainer_pool)
    # With the base model, because the reference's logprobs are stored under this entry's name.
    model = session.origin, recipe.model.precision
    entry = journal.entry(step, "load", model, recipe.algorithm.type, session.inputs.draws_key(draws))
    batch = Batch(step, draws, (entry,))
    with session.meter.stage("load", trainers):
        if journal.result(entry) is None:
            counts = sum(trainers.call(OfflineTrainerWorker.load_rows, entry, draws), Counter(rows=len(draws)))
            journal.finish(entry, batch, prefixed("train", counts))
    return batch
