"""Sample and grade every held-out row once."""

from pawl.components.handles import Metrics, Progress, RunHandle
from pawl.infra.session import Session
from pawl.infra.workers.grader import GraderWorker
from pawl.tasks.generate import sample_prompts
from pawl.tasks.score import grade_batch
from pawl.tasks.stage import stage


@stage
def validate(run: RunHandle, progress: Progress) -> Metrics:
    session = Session.of(run)
    rows, spec = session.inputs.validation, session.inputs.rollout_spec(held_out=True)
    assert rows is not None
    with session.meter.stage("validate", session.pools.engine_pool):
        prompts = rows.draw(range(len(rows)))
        batch = sample_prompts(session, progress.step, "validate-generate", progress.step, prompts, spec)
        batch = grade_batch(session, "validate-score", batch)
        return session.pools.graders.call_first(GraderWorker.summarise, batch, held_out=True).metrics
