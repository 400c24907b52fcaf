"""Finish a step: write its rollouts and its line of metrics, and tell the trackers and the user."""

from pawl.components.handles import Metrics, Progress, RunHandle, StepFinished, TrainedStep
from pawl.components.storage.retention import prune_rollouts
from pawl.components.summary import Summary
from pawl.infra.session import Session
from pawl.infra.tracking.base import StepReport
from pawl.infra.workers.grader import GraderWorker
from pawl.tasks.stage import stage


@stage
def report(run: RunHandle, progress: Progress, trained: TrainedStep | None, validation: Metrics) -> None:
    """`trained` is None for step 0, which only validates."""
    session, step = Session.of(run), progress.step
    summary, metrics = Summary({}), dict(validation)
    if trained is not None:
        if session.recipe.on_policy:
            summary = session.pools.graders.call_first(GraderWorker.summarise, trained.batch, held_out=False)
        metrics |= summary.metrics | trained.metrics  # Dynamic sampling saw more than the batch holds.
    timings, peaks = session.meter.take()
    metrics |= timings | session.pools.sampler.take_figures()
    session.directory.metrics.append(step, metrics)
    session.last_finished_step = step
    session.watch.record(step, metrics)

    # Memory goes to the trackers alone, so that timings are all that differs between two equal runs' files.
    numbers = {name: value for name, value in (metrics | peaks).items() if value is not None}
    session.tracker.log(StepReport(step, numbers, summary.histograms, summary.examples, session.flow_runs.innermost))
    session.tell(StepFinished(step, session.total_steps, metrics))
    session.saver.prune(step)
    if session.recipe.rollout.max_age:
        session.lookahead.forget_before(progress.cursor)
    if keep := session.recipe.logging.keep_rollouts:
        prune_rollouts(session.directory, keep, step)
    session.mirror()
