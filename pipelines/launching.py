"""From a resolved recipe to a finished run: the servers, the directory, the mirror and the run flow around it."""

import contextlib
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from typing import TYPE_CHECKING

from pawl.components.errors import PawlError, RunStoppedError, brief, is_disk_full
from pawl.components.handles import Listener, RunHandle
from pawl.components.inputs import Inputs
from pawl.components.recipe.schema import Recipe
from pawl.components.storage.adoption import adopt
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.environment import prepare_environment
from pawl.infra.garbage import collecting_seldom
from pawl.infra.local_server import LocalServer
from pawl.infra.mirror import Mirror
from pawl.infra.prefect_server import external_prefect_ui, local_prefect, reporting_to
from pawl.infra.stop import handling_signals
from pawl.infra.tracking.tracker import Tracker, build_sinks
from pawl.pipelines.checking import checked_inputs

if TYPE_CHECKING:
    from pawl.infra.session import Session

_DISK_FULL = "The disk is full. All finished work is kept: free some space and run the same command."


@collecting_seldom()
def launch(
    recipe: Recipe, place: Callable[[Inputs], RunDirectory], listener: Listener, trial_of: int | None = None
) -> RunDirectory:
    """`place` chooses or makes the directory. A trial ends at that step, and no tracker hears of it."""
    began = time.monotonic()
    prepare_environment()
    try:
        # The server takes longest to start, so it starts first and comes up while the input is checked.
        with handling_signals(), nullcontext() if external_prefect_ui() else local_prefect() as server:
            inputs = checked_inputs(recipe)
            directory = place(inputs)
            with directory.owned():
                mirror = Mirror(recipe.checkpoint.mirror, directory, listener) if recipe.checkpoint.mirror else None
                if mirror:
                    mirror.fetch_if_needed()
                adopt(directory, inputs, listener)
                if inputs.sight:
                    inputs.sight.store = directory.images
                if trial_of:
                    directory.update_state(total_steps=trial_of, is_trial=True)
                for note in inputs.notes():
                    listener(note)
                with mirror.following() if mirror else nullcontext(lambda: None) as push:
                    if directory.is_finished():
                        listener("This run has finished already. Ask for more train.steps to go on.")
                    else:
                        _run(inputs, directory, server, listener, push, began, tracked=not trial_of)
                    if not trial_of and not directory.state().get("published"):
                        _publish(recipe, directory, listener)
    except KeyboardInterrupt:
        raise RunStoppedError("Stopped. The same command continues the run.") from None
    except Exception as error:
        if is_disk_full(error) and not isinstance(error, PawlError):
            raise PawlError(_DISK_FULL) from error
        raise
    return directory


def _run(
    inputs: Inputs,
    directory: RunDirectory,
    server: LocalServer | None,
    listener: Listener,
    mirror: Callable[[], None],
    began: float,
    tracked: bool,
) -> None:
    from pawl.infra.cluster import ray_cluster
    from pawl.infra.session import Session

    verb = "Training" if inputs.recipe.mode == "train" else "Collecting rollouts from"
    listener(f"{verb} {inputs.recipe.model.name} on {len(inputs.train)} rows, in {directory.path}")
    try:
        with ExitStack() as stack:
            stack.enter_context(ray_cluster())
            stack.enter_context(handling_signals())  # Again, as Ray has put a handler of its own in place.
            listener(f"Prefect UI: {stack.enter_context(reporting_to(server))}")
            sinks = build_sinks(inputs.recipe, directory, artifacts=True) if tracked else []
            session = Session(inputs, directory, stack.enter_context(Tracker(sinks, listener)), listener, mirror, began)
            run = stack.enter_context(session.registered())
            session.stop.run(lambda: _call_flow(session, run))
    except RunStoppedError:
        raise
    except Exception as error:
        with contextlib.suppress(OSError):
            directory.update_state(error=str(error) if isinstance(error, PawlError) else brief(error))
        raise


def _call_flow(session: "Session", run: RunHandle) -> None:
    """The flow recovers from what happens within it. This covers Prefect's calls at its start and end."""
    from prefect.exceptions import Abort

    from pawl.flows.training_run import training_run
    from pawl.infra.flow_runs import is_outage

    for tries_left in range(session.recipe.resources.max_restarts, -1, -1):
        try:
            with session.flow_runs.watched():
                return training_run.with_options(flow_run_name=lambda: session.directory.path.name)(run)
        except (Exception, Abort) as error:
            if session.directory.is_finished():
                return None
            session.flow_runs.notice_cancel(error)
            if not is_disk_full(error):
                session.stop.check()
            if not tries_left or not is_outage(error):
                raise
            session.flow_runs.wait_for_server()
    return None


def _publish(recipe: Recipe, directory: RunDirectory, listener: Listener) -> None:
    """Complete the MLflow run and register the model. Until this has worked, each start of the run tries it."""
    from pawl.infra.tracking.mlflow_sink import MlflowSink
    from pawl.infra.tracking.registry import register

    try:
        sink = MlflowSink(recipe, directory)
        sink.open()
        sink.close("FINISHED")
        if recipe.logging.register and recipe.mode == "train":
            version = register(recipe, directory)
            listener(f"Registered in MLflow as {version.name}, version {version.version}.")
    except Exception as error:
        listener(f"The run is finished, but MLflow lacks some of it. The same command tries again. {brief(error)}")
    else:
        directory.update_state(published=True)
