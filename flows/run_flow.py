"""The decorator that makes a function one of a run's Prefect flows."""

import functools
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

from prefect import Flow, flow
from prefect.exceptions import CancelledRun
from prefect.states import Cancelled

from pawl.components.core.handles import RunHandle
from pawl.components.errors import RunStoppedError
from pawl.infra.driver.session import Session

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def run_flow(
    name: str, run_name: str | None = None
) -> Callable[[Callable[Concatenate[RunHandle, Arguments], Result]], Flow[Concatenate[RunHandle, Arguments], Result]]:
    """Make a flow that obeys Cancel in Prefect's UI. A stopped flow ends as cancelled, and raises `CancelledRun`."""

    def decorate(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def wrapper(run: RunHandle, *args: Any, **kwargs: Any) -> Any:
            with Session.of(run).reporter.flow_runs.entered():
                try:
                    return function(run, *args, **kwargs)
                except (RunStoppedError, CancelledRun) as error:
                    return Cancelled(message=str(error))

        return flow(name=name, flow_run_name=run_name, validate_parameters=False, persist_result=False)(wrapper)

    return decorate
