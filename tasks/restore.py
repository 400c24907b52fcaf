"""Bring up the workers, at the start or after a death, and the trainer to the newest sound checkpoint."""

from pawl.components.handles import Progress, RunHandle
from pawl.infra import recovery
from pawl.infra.session import Session
from pawl.tasks.stage import stage


@stage
def restore(run: RunHandle) -> Progress:
    return recovery.restore(Session.of(run))
