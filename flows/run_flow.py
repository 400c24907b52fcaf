"""What all of a run's flows have in common."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import Flow, flow
from prefect.exceptions import CancelledRun
from prefect.states import Cancelled

from pawl.components.errors import RunStoppedError
from pawl.components.handles import RunHandle
from pawl.infra.session import Session

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def run_flow(
    name: str, run_name: str | None = None
) -> Callable[[Callable[Concatenate[RunHandle, Arguments], Result]], Flow[Concatenate[RunHandle, Arguments], Result]]:
    """A flow that Cancel in the UI stops, and that a stop leaves as cancelled. Its caller then gets `CancelledRun`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def watched(run: RunHandle, *args: Any, **kwargs: Any) -> Any:
            with Session.of(run).flow_runs.entered():
                try:
                    return function(run, *args, **kwargs)
                except (RunStoppedError, CancelledRun) as error:
                    return Cancelled(message=str(error))

        return flow(name=name, flow_run_name=run_name, validate_parameters=False, persist_result=False)(watched)

    return decorate
