"""Grade every sample of a batch."""

from pawl.components.errors import PawlError
from pawl.components.handles import Batch, RunHandle
from pawl.infra.session import Session
from pawl.infra.workers.grader import GraderWorker
from pawl.tasks.stage import stage


@stage
def score(run: RunHandle, batch: Batch) -> Batch:
    session = Session.of(run)
    with session.meter.stage("score", session.pools.graders):
        return grade_batch(session, "score", batch)


def grade_batch(session: Session, name: str, batch: Batch) -> Batch:
    environment, inputs = session.recipe.environment, session.inputs
    reward = inputs.reward_name, inputs.reward_code, session.recipe.data.answer_key  # Not where its file is.
    entry = session.journal.entry(batch.step, name, batch.entries, reward, environment.timeout, environment.on_error)
    if session.journal.result(entry) is None:
        with session.stop.interrupting():
            results = session.pools.graders.call(GraderWorker.score, entry, batch)
        total, errors = sum(count for count, _ in results), [error for _, errors in results for error in errors]
        if errors:
            share = "All" if len(errors) == total else f"{len(errors)} of"
            message = f"{share} {total} gradings of step {batch.step} failed. The first: {errors[0]}"
            if len(errors) == total or environment.on_error == "stop":
                raise PawlError(f"{message}\nThe samples are kept: mend the cause, then run the same command or Retry.")
            session.tell(message)
        session.journal.finish(entry, batch)
    else:
        session.tell(f"Step {batch.step}: the journal has the result of {name} already.")
    return batch.extended(entry)
