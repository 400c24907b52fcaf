"""The tasks that produce the graded samples of an on-policy step, from `sync_weights` to `select`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from uuid import uuid4

from pawl.components.config.derived import environments
from pawl.components.core import files
from pawl.components.core.handles import Batch, Listener, Progress, RunHandle
from pawl.components.errors import CannotLearnError, PawlError
from pawl.components.metrics.summary import prefixed
from pawl.components.records import Prompt, RolloutSpec, Sampling
from pawl.components.rewards.failures import check_gradings
from pawl.components.rollout.routes import agree_on_routes
from pawl.components.storage.journal import AHEAD, stage_of
from pawl.infra.driver.context import RunContext
from pawl.infra.driver.session import Session, Workers
from pawl.infra.pools.run_pools import Pools
from pawl.infra.workers.engine import RolloutJob
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.stage import stage

_GRADING_ADVICE = "The samples are kept: fix the cause, then run the same command or Retry."
_PROBE_TOKENS = 16
# Limits on the geometric mean of the probability ratios. Rounding stays far below them, and wrong weights far above.
_PROBE_LIMITS = {"float32": 1.02, "bfloat16": 1.2, "fp8": 2.0}


@stage
def sync_weights(run: RunHandle, progress: Progress) -> Progress:
    """Send the trainer's weights to the engines, and return the progress whose policy they now hold."""
    context, workers, reporter = Session.of(run)
    pools = workers.pools
    if not pools.weights.is_current:  # A step that sends nothing reports no time for this stage.
        with reporter.timer.stage("sync_weights", pools.engine):
            pools.weights.ensure_current(progress.step, partial(_probe_engines, context, pools))
    return Progress(progress.step, progress.cursor)  # Prefect's graph draws an edge only for a new object.


@stage
def generate(run: RunHandle, progress: Progress) -> Batch:
    """Sample completions for the next prompts. An asynchronous run also starts on the prompts of later steps."""
    context, workers, reporter = Session.of(run)
    inputs = context.inputs
    with reporter.timer.stage("generate", workers.pools.engine):
        draws, spec = workers.prompt_draws.next(progress), inputs.rollout_spec()
        batch = _new_batch(context, progress.step + 1, "generate", progress.step, draws, inputs.draws_key(draws), spec)
        if context.recipe.rollout.max_age:
            needed_now = [draws] if context.journal.result(batch.entries[0]) is None else []
            workers.async_rollouts.begin(needed_now + workers.prompt_draws.ahead(progress))
            fill = partial(workers.async_rollouts.take_samples, batch, draws)
        else:
            fill = partial(_sample, workers.pools, RolloutJob(batch.entries[0], draws, spec))

        def fill_and_agree() -> None:
            fill()
            _agree_on_routes(context, workers.pools, batch)

        return _fill_once(context, reporter.notify, batch, fill_and_agree)


@stage
def score(run: RunHandle, batch: Batch) -> Batch:
    """Grade every sample of a batch."""
    context, workers, reporter = Session.of(run)
    with reporter.timer.stage("score", workers.pools.grader):
        return grade_batch(context, workers, reporter.notify, "score", batch)


@stage
def select(run: RunHandle, rounds: list[Batch]) -> Batch | None:
    """Keep the first groups whose rewards differ (dynamic sampling), or return None to ask for another round.

    In a synchronous run, the next step starts at the prompt after the last one that was kept.
    """
    context, workers, reporter = Session.of(run)
    recipe, grader, step = context.recipe, workers.pools.grader, rounds[0].step
    assert recipe.on_policy is not None and recipe.on_policy.dynamic_sampling is not None
    settings, wanted = recipe.on_policy.dynamic_sampling, recipe.rollout.prompts_per_step
    with reporter.timer.stage("select", grader):
        found = [id for batch in rounds for id in grader.call_first(GraderWorker.groups_with_signal, batch)]
        if len(found) < wanted:
            if len(rounds) < settings.max_rounds:
                return None
            message = f"Step {step}: after {len(rounds)} rounds, only {len(found)} of {wanted} groups differ in reward."
            if not found or settings.shortfall == "stop":
                raise CannotLearnError(
                    f"The run cannot learn. {message} The task may be too hard, too easy or wrongly graded. "
                    "(algorithm.dynamic_sampling)"
                )
            reporter.notify(f"{message} Training on those.")
        chosen = tuple(found[:wanted])
        entry = context.journal.entry(step, "select", rounds, chosen)
        # An asynchronous run has already begun its next round, so it drops the surplus prompts.
        batch = Batch(step, chosen, (entry,), max(rounds[-1].group_ids) + 1 if recipe.rollout.max_age else None)
        if context.journal.result(entry) is None:
            metrics = grader.call_first(GraderWorker.select, entry, rounds, chosen)
            if len(rounds) > 1:
                _agree_on_routes(context, workers.pools, batch)
            context.journal.finish(entry, batch, prefixed("train", metrics | {"sampling_rounds": len(rounds)}))
    return batch


@stage
def update_curriculum(run: RunHandle, progress: Progress, rounds: list[Batch]) -> None:
    """Store the pass rates of all that the step sampled, including the groups that `select` dropped."""
    Session.of(run).workers.prompt_draws.record(progress, rounds)


def sample_held_out(
    context: RunContext, pools: Pools, notify: Listener, step: int, prompts: Sequence[Prompt], spec: RolloutSpec
) -> Batch:
    """Sample completions for validation prompts. The engines must hold the weights that `step` produced."""
    batch = _new_batch(context, step, "validate-generate", step, [prompt.draw for prompt in prompts], prompts, spec)
    return _fill_once(context, notify, batch, partial(_sample, pools, RolloutJob(batch.entries[0], prompts, spec)))


def grade_batch(context: RunContext, workers: Workers, notify: Listener, name: str, batch: Batch) -> Batch:
    """Grade a batch into a journal entry of the stage `name`, and return the batch with that entry added."""
    journal, pools = context.journal, workers.pools
    entry = journal.entry(batch.step, name, batch.entries, context.inputs.reward_key)
    # The `on_error` rules `lowest` and `exclude` share a reward key, since they differ only when a grading fails.
    if journal.result(entry) and pools.grader.call_first(GraderWorker.has_other_rule, batch.extended(entry)):
        rules = [settings.on_error for settings in environments(context.recipe).values()]
        entry = journal.entry(batch.step, name, entry, rules)
    if journal.result(entry) is None:
        with context.stop.interrupting():
            outcomes = workers.async_rollouts.take_grades(batch, entry)
            if outcomes is None:
                outcomes = pools.grade(entry, batch)
        try:
            if message := check_gradings(context.recipe, outcomes, f"step {batch.step}", _GRADING_ADVICE):
                notify(message)
        except PawlError:
            if context.inputs.episode_code:  # The next start must run the failed episodes again.
                journal.reopen(batch)
            raise
        journal.finish(entry, batch)
    else:
        notify(f"Step {batch.step}: the journal has the result of {name} already.")
    return batch.extended(entry)


def _new_batch(context: RunContext, step: int, name: str, version: int, ids: Sequence[int], *inputs: object) -> Batch:
    policy = context.model_hash, context.recipe.model.precision, version
    return Batch(step, ids, (context.journal.entry(step, name, policy, *inputs),))


def _sample(pools: Pools, job: RolloutJob) -> None:
    pools.weights.wake_engine()
    pools.sampler.sample(job)


def _agree_on_routes(context: RunContext, pools: Pools, batch: Batch) -> None:
    if context.recipe.model.router_replay:
        pools.trainer.offload(agree_on_routes, context.journal, batch)


def _fill_once(context: RunContext, notify: Listener, batch: Batch, fill: Callable[[], None]) -> Batch:
    """Call `fill` to write the batch's samples, unless the journal has them already."""
    (entry,) = batch.entries
    if context.journal.result(entry) is None:
        with context.stop.interrupting():
            fill()
        context.journal.finish(entry, batch)
    else:
        notify(f"Step {batch.step}: the journal has the result of {stage_of(entry)} already.")
    return batch


def _probe_engines(context: RunContext, pools: Pools) -> None:
    """Check that new weights have arrived: sample a few tokens on each replica, and compare the trainer's logprobs."""
    recipe, (prompt,) = context.recipe, context.inputs.train.draw(range(1))
    replicas, entry = range(len(pools.engine)), context.journal.entry(AHEAD, "probe-0", uuid4().hex)
    spec = RolloutSpec(0, 1, _PROBE_TOKENS, context.inputs.model.max_length, Sampling())
    prompts = [replace(prompt, draw=replica, initial_messages=None) for replica in replicas]
    with context.stop.interrupting():
        pools.sampler.sample(RolloutJob(entry, prompts, spec))
    by_rank = pools.awake(pools.trainer).call(TrainerWorker.mismatch, Batch(AHEAD, replicas, (entry,)))
    files.remove_folder(context.journal.folder / entry)

    is_fp8 = recipe.rollout.engine.fp8 or recipe.train.backend.fp8
    limit = _PROBE_LIMITS["fp8" if is_fp8 else pools.trainer.call_first(TrainerWorker.describe).precision]
    for replica, gap in (item for gaps in by_rank for item in gaps.items()):
        if not gap <= math.log(limit):
            raise PawlError(
                f"Replica {replica} of the {recipe.rollout.engine.type} engine does not agree with the trainer after a "
                f"weight update: their probabilities differ by a factor of {math.exp(min(gap, 99)):.3g}, and the limit "
                f"is {limit}. Check rollout.engine.options, and that the engine supports this model."
            )
