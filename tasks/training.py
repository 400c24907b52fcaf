"""The tasks that turn samples into weight updates: `load`, `logprob`, `advantage`, `pack` and `train`."""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import cast

from pawl.components.config.derived import balances_experts
from pawl.components.core.handles import Batch, PackedBatch, Progress, RunHandle, TrainedStep
from pawl.components.distillation.teacher import question_key
from pawl.components.metrics.summary import prefixed
from pawl.components.trainers.base import LogprobQuery
from pawl.infra.driver.context import RunContext
from pawl.infra.driver.session import Session
from pawl.infra.pools.pool import Pool
from pawl.infra.pools.run_pools import Call, Pools
from pawl.infra.workers.bookkeeping import record_step, write_plan
from pawl.infra.workers.teacher import TeacherWorker
from pawl.infra.workers.trainer import OfflineTrainerWorker, TrainerWorker
from pawl.tasks.stage import stage

Calls = dict[str, Call[Counter[str] | None]]  # Keyed by the journal entry that each call fills.


@stage
def load(run: RunHandle, progress: Progress) -> Batch:
    """Tokenise the next rows of an offline dataset."""
    context, workers, reporter = Session.of(run)
    recipe, journal, step = context.recipe, context.journal, progress.step + 1
    trainer, draws = cast(Pool[OfflineTrainerWorker], workers.pools.trainer), context.inputs.next_draws(progress)
    # The base model is part of the name, because the entry of the reference logprobs is named after this one.
    model = context.model_hash, recipe.model.precision
    rows = context.inputs.draws_key(draws), *context.algorithm.prepared_with
    entry = journal.entry(step, "load", model, recipe.algorithm.type, *rows)
    batch = Batch(step, draws, (entry,))
    with reporter.timer.stage("load", trainer):
        if journal.result(entry) is None:
            counts = sum(trainer.call(OfflineTrainerWorker.load_rows, entry, draws), Counter(rows=len(draws)))
            journal.finish(entry, batch, prefixed("train", counts))
    return batch


@stage
def logprob(run: RunHandle, batch: Batch) -> Batch:
    """Run each model that the algorithm needs over the samples: the old policy, reference, critic and teachers."""
    context, workers, reporter = Session.of(run)
    with reporter.timer.stage("logprob", workers.pools.trainer):
        return add_model_outputs(context, workers.pools, batch, held_out=False)


@stage
def advantage(run: RunHandle, batch: Batch) -> Batch:
    """Turn rewards into per-token advantages, on the trainer's device."""
    context, workers, reporter = Session.of(run)
    journal, pools = context.journal, workers.pools
    maths = context.recipe.algorithm, context.inputs.algorithm.custom_code
    entry = journal.entry(batch.step, "advantage", batch.entries, maths)
    with reporter.timer.stage("advantage", pools.trainer):
        if journal.result(entry) is None:
            if context.recipe.mode == "train":  # New advantages lead to new weights, so later entries become stale.
                journal.forget_after(batch.step)
            metrics = pools.awake(pools.trainer).call_first(TrainerWorker.advantage, entry, batch)
            journal.finish(entry, batch, prefixed("train", metrics))
    return batch.extended(entry)


@stage
def pack(run: RunHandle, batch: Batch) -> PackedBatch:
    """Split a batch into updates, and each update into microbatches for each rank."""
    context, workers, reporter = Session.of(run)
    journal, pools, recipe = context.journal, workers.pools, context.recipe_at(batch.step)
    train = context.recipe.train
    layout = train.microbatch_tokens, train.packing, train.backend, [len(pool) for pool in pools.learners]
    # Balancing adds a divisor and computes every sample. Without it, entries keep the names that stored runs have.
    maths = recipe.mode, recipe.train, recipe.algorithm, *["balancing"] * balances_experts(recipe)
    packed = PackedBatch(batch, journal.entry(batch.step, "pack", batch.entries, maths, layout))
    with reporter.timer.stage("pack", pools.trainer):
        if journal.result(packed.entry) is None:
            total_steps = context.inputs.total_steps(Progress(batch.step - 1, min(batch.group_ids)))
            replayed = journal.trained(batch.step)
            arguments = batch, recipe, total_steps, replayed.updates if replayed else None
            plans = [pool.submit(0, TrainerWorker.pack, *arguments) for pool in pools.learners]
            pools.trainer.offload(write_plan, journal, packed, *plans)
    return packed


@stage
def train(run: RunHandle, packed: PackedBatch) -> TrainedStep:
    """Apply a step's updates, or replay those of a journalled step unless the trainer has already applied them."""
    context, workers, reporter = Session.of(run)
    pools, step = workers.pools, packed.batch.step
    record = context.journal.trained(step)
    if record and pools.weights.trainer_at == record.trained.progress:
        return record.trained
    context.stop.check()
    with reporter.timer.stage("train", pools.trainer):
        pools.weights.mark_training()
        results = pools.call_learners(TrainerWorker.train, packed, context.recipe_at(step))
        updates = sum(len(by_rank[0]) for by_rank in results)
        if record:
            trained = record.trained
        else:
            trained = pools.trainer.offload(record_step, context.journal, packed, results)
            if skipped := trained.metrics.get("train/skipped_updates"):
                reporter.notify(f"Step {step}: skipped {skipped} of {updates} updates for a non-finite gradient.")
        pools.weights.mark_trained(trained.progress, weights_changed=updates > 0)
    return trained


def add_model_outputs(context: RunContext, pools: Pools, batch: Batch, held_out: bool) -> Batch:
    """Return the batch with the journal entries of the teachers' outputs and, unless `held_out`, the learners'."""
    samples = replace(batch, entries=batch.entries[:1])  # Leave out the grades, so that new rewards reuse the outputs.
    # The teachers go first, so that on shared devices the trainer stays awake for the stages that follow.
    calls = _teacher_calls(context, pools, samples, held_out)
    if not held_out:
        calls |= _learner_calls(context, pools, samples)
    if missing := {entry: call for entry, call in calls.items() if context.journal.result(entry) is None}:
        context.stop.check()
    for (entry, (pool, *_)), counts in zip(missing.items(), pools.call_each([*missing.values()]), strict=True):
        total, metrics = sum(filter(None, counts), Counter[str]()), {}
        if total and context.inputs.algorithm.teacher_cache:
            metrics["cached_share"] = total["cached"] / total.total()
        context.journal.finish(entry, samples, prefixed(f"cache/{pool.name}", metrics))
    return replace(batch, entries=(*batch.entries, *calls))


def _learner_calls(context: RunContext, pools: Pools, samples: Batch) -> Calls:
    by_pool = defaultdict[Pool[TrainerWorker], dict[str, LogprobQuery]](dict)
    for column, query in context.algorithm.queries.items():
        by_pool[pools.critic if query.model == "critic" and len(pools.critic) else pools.trainer][column] = query
    critic = context.recipe.critic and (context.recipe.critic.kind, context.critic_hash)
    calls: Calls = {}
    for pool, queries in by_pool.items():
        entry = context.journal.entry(samples.step, "logprob", samples.entries, queries, critic)
        calls[entry] = pool, TrainerWorker.logprob, (entry, samples, queries)
    return calls


def _teacher_calls(context: RunContext, pools: Pools, samples: Batch, held_out: bool) -> Calls:
    inputs, name = context.inputs, "validate-logprob" if held_out else "logprob"
    calls: Calls = {}
    for index, pool in pools.teachers.items():
        key = question_key(inputs.recipe, inputs.model, inputs.algorithm.teachers, held_out)
        entry = context.journal.entry(samples.step, name, samples.entries, index, key)
        calls[entry] = pool, TeacherWorker.annotate, (entry, samples, held_out)
    return calls
