"""Grade every sample of a batch."""

from dataclasses import replace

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
    environment, data = replace(session.recipe.environment, workers=1), session.recipe.data
    entry = session.journal.entry(
        batch.step, name, batch.entries, environment, data.answer_key, session.inputs.reward_code
    )
    if session.journal.result(entry) is None:
        results = session.pools.graders.call(GraderWorker.score, entry, batch)
        total, errors = sum(count for count, _ in results), [error for _, errors in results for error in errors]
        if len(errors) == total:
            raise PawlError(
                f"All {total} gradings of step {batch.step} failed. The first: {errors[0]}\n"
                "The samples are kept: mend the cause and run the same command."
            )
        if errors:
            session.tell(f"{len(errors)} of {total} gradings of step {batch.step} failed. The first: {errors[0]}")
        session.journal.finish(entry)
    return batch.extended(entry)
