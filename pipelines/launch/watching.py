"""Joins the `listener` and `callback` of a Python command into the one listener that `launch` takes."""

from collections.abc import Iterator
from contextlib import contextmanager

from pawl.components.core.handles import Listener
from pawl.components.errors import RunStoppedError
from pawl.components.runs.callbacks import Callback, Watcher


@contextmanager
def watching(listener: Listener | None, callback: Callback | None = None) -> Iterator[Watcher]:
    """Yield the listener for `launch`. If the callback raised, its error is raised once the run has saved."""
    watcher = Watcher(listener or (lambda event: None), callback)
    try:
        yield watcher
    except RunStoppedError:
        if watcher.error is None:
            raise
    if watcher.error is not None:
        watcher.error.add_note("The run's callback raised this. Every step is kept, and the same call continues it.")
        raise watcher.error
