"""Joins the `listener` and `callback` of a Python command into the one listener that `launch` takes."""

from collections.abc import Iterator
from contextlib import contextmanager

from pawl.components.core.handles import Listener
from pawl.components.errors import RunStoppedError
from pawl.components.runs.callbacks import Callback, Watcher
from pawl.pipelines.launch.notebook_progress import NotebookProgress, in_notebook


@contextmanager
def watching(listener: Listener | None, callback: Callback | None = None) -> Iterator[Watcher]:
    """Yield the listener for `launch`. If the callback raised, its error is raised once the run has saved."""
    notebook, outcome = NotebookProgress() if listener is None and in_notebook() else None, "Failed"
    watcher = Watcher(listener if listener is not None else notebook or (lambda event: None), callback)
    try:
        yield watcher
        outcome = "Finished"
    except RunStoppedError:
        outcome = "Stopped"
        if watcher.error is None:
            raise
    finally:
        if notebook:
            notebook.end(outcome)
    if watcher.error is not None:
        watcher.error.add_note("The run's callback raised this. Every step is kept, and the same call continues it.")
        raise watcher.error
