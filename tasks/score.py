"""Grade every sample of a batch."""

from pawl.components.environments.failures import check_gradings
from pawl.components.errors import PawlError
from pawl.components.handles import Batch, RunHandle
from pawl.infra.session import Session
from pawl.tasks.stage import stage

_ADVICE = "The samples are kept: mend the cause, then run the same command or Retry."


@stage
def score(run: RunHandle, batch: Batch) -> Batch:
    session = Session.of(run)
    with session.meter.stage("score", session.pools.graders):
        return grade_batch(session, "score", batch)


def grade_batch(session: Session, name: str, batch: Batch) -> Batch:
    entry = session.journal.entry(batch.step, name, batch.entries, session.inputs.reward_key)
    if session.journal.result(entry) is None:
        with session.stop.interrupting():
            outcomes = session.lookahead.take_grades(batch, entry)
            if outcomes is None:
                outcomes = session.pools.grade(entry, batch)
        try:
            if message := check_gradings(session.recipe, outcomes, f"step {batch.step}", _ADVICE):
                session.tell(message)
        except PawlError:
            if session.inputs.episode_code:  # So that the next start plays the failed episodes again.
                session.journal.reopen(batch)
            raise
        session.journal.finish(entry, batch)
    else:
        session.tell(f"Step {batch.step}: the journal has the result of {name} already.")
    return batch.extended(entry)
