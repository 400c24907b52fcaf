"""Score every held-out row once: by sampling and grading, or by the loss itself."""

from pawl.components.handles import Batch, Metrics, Progress, RunHandle
from pawl.components.losses.tally import Tally
from pawl.components.records import Group
from pawl.components.summary import prefixed
from pawl.infra.session import Session
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.generate import sample_held_out
from pawl.tasks.logprob import ask_teachers_of_held_out
from pawl.tasks.score import grade_batch
from pawl.tasks.stage import stage

_ROWS_AT_ONCE = 256


@stage
def validate(run: RunHandle, progress: Progress) -> Metrics:
    session = Session.of(run)
    rows, spec = session.inputs.validation, session.inputs.rollout_spec(held_out=True)
    assert rows is not None
    with session.meter.stage("validate", session.pools.engine_pool):
        prompts = rows.draw(range(len(rows)))
        batch = sample_held_out(session, progress.step, prompts, spec)
        batch = ask_teachers_of_held_out(session, grade_batch(session, "validate-score", batch))
        return session.pools.graders.call_first(GraderWorker.summarise, batch, held_out=True).metrics


@stage
def validate_loss(run: RunHandle, progress: Progress) -> Metrics:
    session = Session.of(run)
    rows, total, divisor = session.inputs.validation, Tally(), 0.0
    assert rows is not None
    with session.meter.stage("validate", session.pools.trainer_pool):
        for start in range(0, len(rows), _ROWS_AT_ONCE):
            session.stop.check()
            examples = rows.examples(range(start, min(start + _ROWS_AT_ONCE, len(rows))))
            groups = [session.algorithm.prepare(group, session.inputs.model.pad_token_id) for group in examples]
            given = _with_teaching(session, progress.step, groups) if session.recipe.teachers else groups
            for tally, count in session.pools.trainers().call(TrainerWorker.evaluate, given):
                total.add(tally)
                divisor += count
    # With teachers it is the cross-entropy alone, which can be set beside SFT's and other students'.
    loss = total.metrics().get("ce_loss", total.loss / divisor)
    return prefixed("validation", total.metrics() | {"loss": loss, "samples": len(rows)})


def _with_teaching(session: Session, step: int, groups: list[Group]) -> Batch:
    """By way of the journal, since what teachers say is too much for the driver."""
    journal, ids, rows = session.journal, [group.id for group in groups], session.inputs.validation
    assert rows is not None
    batch = Batch(step, ids, (entry := journal.entry(step, "validate-load", rows.identity, ids),))
    if journal.result(entry) is None:
        for group in groups:
            journal.write_group(entry, group)
        journal.finish(entry, batch)
    return ask_teachers_of_held_out(session, batch)
