"""Bring the engines up to the trainer's weights."""

from pawl.components.handles import Progress, RunHandle
from pawl.infra.probe import probe_engines
from pawl.infra.session import Session
from pawl.tasks.stage import stage


@stage
def sync_weights(run: RunHandle, progress: Progress) -> Progress:
    """Returns the progress whose policy the engines now hold."""
    session = Session.of(run)
    pools = session.pools
    if not pools.engine_is_current:
        with session.meter.stage("sync_weights", pools.engine_pool):
            pools.send_weights(progress.step)
            if not pools.engine_is_probed:
                probe_engines(session)
                pools.engine_is_probed = progress.step > 0  # Before that, an update that did nothing might pass.
    return Progress(progress.step, progress.cursor)  # A new object, which Prefect's graph shows as an edge.
