"""Takes a resolved recipe to a finished run: starts the servers, opens the run directory and calls the run flow."""

import contextlib
import time
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from pawl.components.config.schema import Recipe
from pawl.components.core.handles import Listener, RunHandle
from pawl.components.core.paths import format_suffix, is_hub_id, is_pattern
from pawl.components.core.pins import Pins, pinned
from pawl.components.errors import CannotLearnError, PawlError, RunStoppedError, brief, is_disk_full
from pawl.components.preflight.recipe import refuse_broken_code
from pawl.components.runs.early_stopping import finished_note
from pawl.components.runs.inputs import Inputs
from pawl.components.runs.resume import start_or_resume
from pawl.components.runs.stored_recipes import RecipeOrigin, stored_pins
from pawl.components.secrets import masked
from pawl.components.serving.access import endpoint_note
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.driver.services import Services, kept_services
from pawl.infra.process.garbage import collecting_seldom
from pawl.infra.process.stop import handling_signals
from pawl.infra.remote.mirror import Mirror
from pawl.infra.services.prefect_server import reporting_to
from pawl.infra.tracking.tracker import Tracker, build_sinks
from pawl.infra.workers.gym import check_gym
from pawl.pipelines.commands.check import checked_inputs
from pawl.pipelines.commands.report import leave_report
from pawl.pipelines.commands.ui import prefect_note

if TYPE_CHECKING:
    from pawl.infra.driver.context import RunContext

Adapt = Callable[["RunContext"], "RunContext"]
_DISK_FULL = "The disk is full. All finished work is kept: free some space and run the same command."


@collecting_seldom()
def launch(
    recipe: Recipe,
    choose_directory: Callable[[Inputs], RunDirectory],
    listener: Listener,
    pins: Pins,
    origin: RecipeOrigin | None = None,
    trial_of: int | None = None,
    adapt: Adapt = lambda context: context,
    began: float | None = None,
) -> RunDirectory:
    """Start or continue a run in the directory that `choose_directory` returns, and wait until it has finished.

    `pins` are the stored pins of the run or its parent, if they are known beforehand. With `trial_of`, the run is a
    trial for `pawl verify`: it ends at that step and reports to no tracker. A sweep uses `adapt` to give the run its
    journal and stop signal, and `began` to count `checkpoint.must_save_by` from its own `time.monotonic()`.
    """
    began = began or time.monotonic()
    try:
        with handling_signals(), kept_services(starts_fork_server=not _names_absent_files(recipe)) as services:
            with pinned(pins):
                inputs = checked_inputs(recipe)
            directory = choose_directory(inputs)
            if not trial_of and not directory.last_trained_step():
                with pinned(inputs.pins):
                    refuse_broken_code(inputs)
                check_gym(inputs, listener, may_install=True)
            with directory.owned(), ExitStack() as stack:
                mirror = Mirror(recipe.checkpoint.mirror, directory, listener) if recipe.checkpoint.mirror else None
                if mirror:
                    mirror.fetch_if_needed()
                if stored_pins(directory).conflicts_with(inputs.pins):  # The directory holds a run with older pins.
                    with pinned(stored_pins(directory)):
                        inputs = checked_inputs(recipe)
                stack.enter_context(pinned(inputs.pins))
                start_or_resume(directory, inputs, listener, origin)
                if inputs.image_inputs:
                    inputs.image_inputs.store = directory.images
                if trial_of:
                    directory.update_state(total_steps=trial_of, is_trial=True)
                for note in inputs.notes():
                    listener(note)
                with mirror.following() if mirror else nullcontext(lambda: None) as push:
                    if directory.is_finished():
                        listener(finished_note(directory))
                        if not trial_of and not directory.read_state().published:  # A kill may have come first.
                            leave_report(directory, listener)
                    else:
                        _run(inputs, directory, services, listener, push, began, adapt, tracked=not trial_of)
                    if not trial_of and not directory.read_state().published:
                        _publish(recipe, directory, listener)
    except KeyboardInterrupt:
        raise RunStoppedError("Stopped. The same command continues the run.") from None
    except Exception as error:
        if is_disk_full(error) and not isinstance(error, PawlError):
            raise PawlError(_DISK_FULL) from error
        raise
    return directory


def _names_absent_files(recipe: Recipe) -> bool:
    """Return whether the recipe names a missing local file. That error need not wait for the fork server's imports."""
    names = [recipe.model.name, *(source.name for source in recipe.data.sources().values())]
    local = (x for x in names if x and ("/" in x or format_suffix(Path(x))) and not is_hub_id(x) and not is_pattern(x))
    return any(not Path(name).expanduser().exists() for name in local)


def _run(
    inputs: Inputs,
    directory: RunDirectory,
    services: Services,
    listener: Listener,
    mirror: Callable[[], None],
    began: float,
    adapt: Adapt,
    tracked: bool,
) -> None:
    from pawl.infra.driver.context import RunContext
    from pawl.infra.driver.reporter import Reporter
    from pawl.infra.driver.session import Session, Workers

    verb = "Training" if inputs.recipe.mode == "train" else "Collecting rollouts from"
    listener(f"{verb} {inputs.recipe.model.name} on {len(inputs.train)} rows, in {directory.path}")
    if endpoint := inputs.recipe.rollout.endpoint:
        listener(endpoint_note(endpoint))
    try:
        with ExitStack() as stack:
            stack.enter_context(services.connected_to_ray())
            stack.enter_context(handling_signals())  # Ray has just replaced the signal handlers.
            listener(prefect_note(stack.enter_context(reporting_to(services.prefect)), services.prefect))
            sinks = build_sinks(inputs.recipe, directory, artifacts=True) if tracked else ()
            tracker, context = stack.enter_context(Tracker(sinks, listener)), adapt(RunContext.load(inputs, directory))
            reporter = Reporter(context, tracker, listener, mirror, began)
            run = stack.enter_context(Session(context, Workers(), reporter).registered())
            context.stop.run(lambda: _call_flow(run))
            if tracked:
                leave_report(directory, listener)  # Before the trackers close, since they link to it.
    except RunStoppedError:
        raise
    except Exception as error:
        with contextlib.suppress(OSError):
            directory.update_state(error=masked(str(error)) if isinstance(error, PawlError) else brief(error))
        raise


def _call_flow(run: RunHandle) -> None:
    """Call the run flow, and retry if Prefect's server is down as it starts or ends. The flow handles other outages."""
    from prefect.exceptions import Abort

    from pawl.flows.training_run import training_run
    from pawl.infra.driver.session import Session
    from pawl.infra.services.flow_runs import is_outage

    context, _, reporter = Session.of(run)
    for tries_left in range(context.recipe.resources.max_restarts, -1, -1):
        try:
            with reporter.flow_runs.watched():
                training_run.with_options(flow_run_name=lambda: context.directory.path.name)(run)
            return
        except (Exception, Abort) as error:
            if context.directory.is_finished():
                return
            reporter.flow_runs.notice_cancel(error)
            if not (is_disk_full(error) or isinstance(error, CannotLearnError)):
                context.stop.check()
            if not tries_left or not is_outage(error):
                raise
            reporter.flow_runs.wait_for_server()


def _publish(recipe: Recipe, directory: RunDirectory, listener: Listener) -> None:
    """Complete the MLflow run and register the model. Each start of the run retries this until it succeeds."""
    from pawl.infra.tracking.mlflow_sink import MlflowSink
    from pawl.infra.tracking.registry import register

    try:
        sink = MlflowSink(recipe, directory)
        sink.open()
        sink.close("FINISHED")
        if recipe.logging.register and recipe.mode == "train" and directory.model_folder.is_dir():
            version = register(recipe, directory)
            listener(f"Registered in MLflow as {version.name}, version {version.version}.")
    except Exception as error:
        listener(f"The run is finished, but MLflow lacks some of it. The same command tries again. {brief(error)}")
    else:
        directory.update_state(published=True)
