"""Bring the engines up to the trainer's weights."""

from pawl.components.handles import Progress, RunHandle
from pawl.infra.session import Session
from pawl.tasks.stage import stage


@stage
def sync_weights(run: RunHandle, progress: Progress) -> Progress:
    """Returns the progress whose policy the engines now hold."""
    session = Session.of(run)
    if not session.pools.engine_is_current:
        with session.meter.stage("sync_weights", session.pools.engine_pool):
            session.pools.send_weights(progress.step)
    return Progress(progress.step, progress.cursor)  # A new object, which Prefect's graph shows as an edge.
