"""Dynamic sampling: keep the first groups whose rewards differ, once there are enough of them."""

from pawl.components.errors import CannotLearnError
from pawl.components.handles import Batch, RunHandle
from pawl.components.summary import prefixed
from pawl.infra.session import Session
from pawl.infra.workers.grader import GraderWorker
from pawl.tasks.stage import stage


@stage
def select(run: RunHandle, rounds: list[Batch]) -> Batch | None:
    """None asks for another round. A synchronous next step draws again the prompts after the last one kept."""
    session, step = Session.of(run), rounds[0].step
    graders, algorithm, wanted = (
        session.pools.graders,
        session.recipe.on_policy,
        session.recipe.rollout.prompts_per_step,
    )
    assert algorithm is not None and algorithm.dynamic_sampling is not None
    with session.meter.stage("select", graders):
        found = [id for batch in rounds for id in graders.call_first(GraderWorker.with_signal, batch)]
        if len(found) < wanted:
            if len(rounds) < algorithm.dynamic_sampling.max_rounds:
                return None
            message = f"Step {step}: after {len(rounds)} rounds, only {len(found)} of {wanted} groups differ in reward."
            if not found or algorithm.dynamic_sampling.shortfall == "stop":
                raise CannotLearnError(
                    f"The run cannot learn. {message} The task may be too hard, too easy or wrongly graded. "
                    "(algorithm.dynamic_sampling)"
                )
            session.tell(f"{message} Training on those.")
        chosen = tuple(found[:wanted])
        entry = session.journal.entry(step, "select", rounds, chosen)
        is_ahead = session.recipe.rollout.max_age > 0  # Then the next round has begun, and the surplus is dropped.
        batch = Batch(step, chosen, (entry,), max(rounds[-1].group_ids) + 1 if is_ahead else None)
        if session.journal.result(entry) is None:
            figures = graders.call_first(GraderWorker.select, entry, rounds, chosen)
            session.journal.finish(entry, batch, prefixed("train", figures | {"sampling_rounds": len(rounds)}))
    return batch
