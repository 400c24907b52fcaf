"""Start a run, or continue it."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

from pawl.components.errors import PawlError, RunStoppedError, brief
from pawl.components.handles import Listener
from pawl.components.inputs import Inputs
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.environment import prepare_environment
from pawl.infra.local_server import LocalServer
from pawl.infra.prefect_server import external_prefect_ui, local_prefect, reporting_to
from pawl.infra.tracking.tracker import Tracker, build_sinks
from pawl.pipelines.checking import checked_inputs
from pawl.pipelines.inspecting import status
from pawl.pipelines.recipe_source import RecipeSource, default_run_dir, resolve_recipe


def train(
    recipe: RecipeSource,
    *overrides: str,
    run_dir: str | os.PathLike[str] | None = None,
    listener: Listener = lambda event: None,
) -> dict[str, Any]:
    """Train to the end and return the run's `status`. `listener` is told of each finished step and of any note.

    Raises `InputError` before any worker starts, `RunStoppedError` on Ctrl-C or SIGTERM, or another `PawlError`.
    """
    resolved = resolve_recipe(recipe, overrides)
    directory = RunDirectory(Path(run_dir) if run_dir else default_run_dir(recipe))
    prepare_environment()
    try:
        # The server takes longest to start, so it starts first and comes up while the input is checked.
        with _sigterm_as_interrupt(), nullcontext() if external_prefect_ui() else local_prefect() as server:
            inputs = checked_inputs(resolved)
            with directory.owned():
                directory.adopt(inputs)
                for note in inputs.notes():
                    listener(note)
                if directory.is_finished():
                    listener("This run has finished already. Ask for more train.steps to go on.")
                else:
                    _run(inputs, directory, server, listener)
    except KeyboardInterrupt:
        raise RunStoppedError("Stopped. The same command continues the run.") from None
    return status(directory.path)


def _run(inputs: Inputs, directory: RunDirectory, server: LocalServer | None, listener: Listener) -> None:
    from pawl.flows.training_run import training_run
    from pawl.infra.cluster import ray_cluster
    from pawl.infra.session import Session

    listener(f"Training {inputs.recipe.model.name} on {len(inputs.train)} rows, in {directory.path}")
    try:
        with ExitStack() as stack:
            stack.enter_context(ray_cluster())
            stack.enter_context(_sigterm_as_interrupt())  # Again, as Ray has put a handler of its own in place.
            tracker = stack.enter_context(Tracker(build_sinks(inputs.recipe, directory), listener))
            run = stack.enter_context(Session(inputs, directory, tracker, listener).registered())
            listener(f"Prefect UI: {stack.enter_context(reporting_to(server))}")
            training_run.with_options(flow_run_name=lambda: directory.path.name)(run)
    except Exception as error:
        directory.update_state(error=str(error) if isinstance(error, PawlError) else brief(error))
        raise


@contextmanager
def _sigterm_as_interrupt() -> Iterator[None]:
    """Every finished stage is in the journal, so stopping needs only to unwind."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        yield
