"""The tasks that score every validation row once: `validate` for on-policy runs and `validate_loss` for others."""

from collections import Counter
from collections.abc import Iterator

from pawl.components.algorithms.offline import prepared_groups
from pawl.components.core.handles import Batch, Metrics, Progress, RunHandle
from pawl.components.data.dataset import Dataset
from pawl.components.losses.tally import Tally
from pawl.components.metrics.summary import prefixed
from pawl.components.records import Group
from pawl.infra.driver.context import RunContext
from pawl.infra.driver.session import Session
from pawl.infra.pools.run_pools import Pools
from pawl.infra.workers.grader import GraderWorker
from pawl.infra.workers.trainer import TrainerWorker
from pawl.tasks.sampling import grade_batch, sample_held_out
from pawl.tasks.stage import stage
from pawl.tasks.training import add_model_outputs

_ROWS_AT_ONCE = 256


@stage
def validate(run: RunHandle, progress: Progress) -> Metrics:
    """Sample and grade completions of the validation prompts."""
    context, workers, reporter = Session.of(run)
    pools, rows, spec = workers.pools, context.inputs.validation, context.inputs.rollout_spec(held_out=True)
    assert rows is not None
    with reporter.timer.stage("validate", pools.engine):
        batch = sample_held_out(context, pools, reporter.notify, progress.step, rows.draw(range(len(rows))), spec)
        batch = grade_batch(context, workers, reporter.notify, "validate-score", batch)
        batch = add_model_outputs(context, pools, batch, held_out=True)
        return pools.grader.call_first(GraderWorker.summarise, batch, held_out=True).metrics


@stage
def validate_loss(run: RunHandle, progress: Progress) -> Metrics:
    """Compute the training loss on the validation rows."""
    context, workers, reporter = Session.of(run)
    pools, rows, total, divisor = workers.pools, context.inputs.validation, Tally(), 0.0
    assert rows is not None
    with reporter.timer.stage("validate", pools.trainer):
        measured = Counter[str]()  # KTO's loss needs its KL over all the rows before it can score any of them.
        for groups in _in_parts(run, rows) if context.algorithm.needs_mismatches else ():
            for counts in pools.awake(pools.trainer).call(TrainerWorker.measure_mismatches, groups):
                measured.update(counts)
        for groups in _in_parts(run, rows):
            given = _with_teacher_outputs(context, pools, progress.step, groups) if pools.teachers else groups
            for tally, count in pools.awake(pools.trainer).call(TrainerWorker.evaluate, given, measured):
                total.add(tally)
                divisor += count
    metrics = context.algorithm.held_out_metrics(total, divisor)
    # A run with teachers reports the cross-entropy alone, which is comparable with SFT's and with other students'.
    return prefixed("validation", metrics | {"loss": metrics.get("ce_loss", metrics["loss"]), "samples": len(rows)})


def _in_parts(run: RunHandle, rows: Dataset) -> Iterator[list[Group]]:
    (context, _, reporter), starts = Session.of(run), range(0, len(rows), _ROWS_AT_ONCE)
    for number, start in enumerate(starts, 1):
        context.stop.check()
        reporter.activities.begin("validate", f"{number}/{len(starts)}" if len(starts) > 1 else "")
        yield list(prepared_groups(context.algorithm, rows, range(len(rows)), part=slice(start, start + _ROWS_AT_ONCE)))


def _with_teacher_outputs(context: RunContext, pools: Pools, step: int, groups: list[Group]) -> Batch:
    """Write the groups to the journal and add the teachers' outputs there, since they are too large for the driver."""
    journal, ids, rows = context.journal, [group.id for group in groups], context.inputs.validation
    assert rows is not None
    batch = Batch(step, ids, (entry := journal.entry(step, "validate-load", rows.identity, ids),))
    if journal.result(entry) is None:
        for group in groups:
            journal.write_group(entry, group)
        journal.finish(entry, batch)
    return add_model_outputs(context, pools, batch, held_out=True)
