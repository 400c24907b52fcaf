"""Sample completions for the next prompts. An asynchronous run also begins those of later steps."""

from collections.abc import Callable, Sequence
from functools import partial

from pawl.components.handles import Batch, Progress, RunHandle
from pawl.components.records import Prompt
from pawl.components.rollout import RolloutSpec
from pawl.components.storage.journal import stage_of
from pawl.infra.session import Session
from pawl.infra.workers.engine import Order
from pawl.tasks.stage import stage


@stage
def generate(run: RunHandle, progress: Progress) -> Batch:
    session = Session.of(run)
    inputs, lookahead = session.inputs, session.lookahead
    with session.meter.stage("generate", session.pools.engine_pool):
        draws, spec = inputs.next_draws(progress), inputs.rollout_spec()
        batch = _batch(session, progress.step + 1, "generate", progress.step, draws, inputs.draws_key(draws), spec)
        if not session.recipe.rollout.max_age:
            return _unless_done(session, batch, partial(_sample, session, Order(batch.entries[0], draws, spec)))
        is_new = session.journal.result(batch.entries[0]) is None
        lookahead.begin([draws] * is_new + inputs.draws_ahead(progress))
        return _unless_done(session, batch, partial(lookahead.take_samples, batch, draws))


def sample_held_out(session: Session, step: int, prompts: Sequence[Prompt], spec: RolloutSpec) -> Batch:
    """The engines must hold the policy after that step."""
    batch = _batch(session, step, "validate-generate", step, [prompt.draw for prompt in prompts], prompts, spec)
    return _unless_done(session, batch, partial(_sample, session, Order(batch.entries[0], prompts, spec)))


def _batch(session: Session, step: int, name: str, version: int, ids: Sequence[int], *inputs: object) -> Batch:
    policy = session.origin, session.recipe.model.precision, version
    return Batch(step, ids, (session.journal.entry(step, name, policy, *inputs),))


def _sample(session: Session, order: Order) -> None:
    session.pools.engines()
    session.pools.sampler.sample(order)


def _unless_done(session: Session, batch: Batch, fill: Callable[[], None]) -> Batch:
    (entry,) = batch.entries
    if session.journal.result(entry) is None:
        with session.stop.interrupting():
            fill()
        session.journal.finish(entry, batch)
    else:
        session.tell(f"Step {batch.step}: the journal has the result of {stage_of(entry)} already.")
    return batch
