"""Ask every model that the algorithm names about the trained tokens: old policy, reference, critic and teachers."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from pawl.components.distillation.teacher import question_key
from pawl.components.handles import Batch, RunHandle
from pawl.components.summary import prefixed
from pawl.components.trainers.base import LogprobQuery
from pawl.infra.pool import Pool
from pawl.infra.pools import Call
from pawl.infra.session import Session
from pawl.infra.workers.teacher import TeacherWorker
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage

Calls = Mapping[str, Call[Counter[str] | None]]  # By the journal entry that each fills.


@stage
def logprob(run: RunHandle, batch: Batch) -> Batch:
    session = Session.of(run)
    samples = replace(batch, entries=batch.entries[:1])  # Without their rewards, so that others leave it valid.
    with session.meter.stage("logprob", session.pools.trainer_pool):
        # Teachers first, so that on shared devices the trainer stays awake for what follows.
        return _annotated(session, batch, {**_of_teachers(session, samples, False), **_of_learners(session, samples)})


def ask_teachers_of_held_out(session: Session, batch: Batch) -> Batch:
    return _annotated(session, batch, _of_teachers(session, replace(batch, entries=batch.entries[:1]), True))


def _of_learners(session: Session, samples: Batch) -> Calls:
    pools, by_pool = session.pools, defaultdict[Pool[TrainerWorker], dict[str, LogprobQuery]](dict)
    for column, query in session.algorithm.queries.items():
        is_apart = query.model == "critic" and pools.critic_pool in pools.learners
        by_pool[pools.critic_pool if is_apart else pools.trainer_pool][column] = query
    critic, calls = session.recipe.critic and (session.recipe.critic.kind, session.critic_origin), {}
    for pool, queries in by_pool.items():
        entry = session.journal.entry(samples.step, "logprob", samples.entries, queries, critic)
        calls[entry] = pool, TrainerWorker.logprob, (entry, samples, queries)
    return calls


def _of_teachers(session: Session, samples: Batch, held_out: bool) -> Calls:
    inputs, name, calls = session.inputs, "validate-logprob" if held_out else "logprob", {}
    for index, pool in session.pools.teachers.items():
        asked = question_key(inputs.recipe, inputs.model, inputs.algorithm.teachers, held_out)
        entry = session.journal.entry(samples.step, name, samples.entries, index, asked)
        calls[entry] = pool, TeacherWorker.teach, (entry, samples, held_out)
    return calls


def _annotated(session: Session, batch: Batch, calls: Calls) -> Batch:
    journal, samples = session.journal, replace(batch, entries=batch.entries[:1])
    if missing := {entry: call for entry, call in calls.items() if journal.result(entry) is None}:
        session.stop.check()
    for (entry, (pool, *_)), counts in zip(missing.items(), session.pools.together([*missing.values()]), strict=True):
        total = sum(filter(None, counts), Counter[str]())
        figures = (
            {"cached_share": total["cached"] / total.total()}
            if total and session.inputs.algorithm.teacher_cache
            else {}
        )
        journal.finish(entry, samples, prefixed(f"cache/{pool.name}", figures))
    return replace(batch, entries=(*batch.entries, *calls))
