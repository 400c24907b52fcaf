"""Tracking of a run's Prefect flow runs: cancellation, server outages, and flow runs that a dead driver left open."""

import contextlib
import threading
import time
from collections.abc import Iterator
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.filters import FlowRunFilter, TaskRunFilter
from prefect.context import FlowRunContext
from prefect.exceptions import Abort, CancelledRun
from prefect.states import Cancelled, Crashed, State

from pawl.components.errors import PawlError
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.stop import Stop

_CANCELLED = "it was cancelled in Prefect"
_POLL_SECONDS = 5
_OUTAGE_SECONDS = 1800
_OPEN = {"type": {"any_": ["PENDING", "RUNNING", "CANCELLING"]}}


def is_outage(error: BaseException) -> bool:
    """Return whether an error, or its cause, means that the Prefect server is unreachable or failing."""
    is_server_error = isinstance(error, httpx.HTTPStatusError) and error.response.is_server_error
    if is_server_error or isinstance(error, httpx.TransportError):
        return True
    return not isinstance(error, PawlError) and error.__cause__ is not None and is_outage(error.__cause__)


class FlowRuns:
    """The Prefect flow runs of one training run. Cancelling any of them in Prefect asks the run to stop."""

    def __init__(self, directory: RunDirectory, stop: Stop) -> None:
        self._directory = directory
        self._stop = stop
        self._running: list[UUID] = []  # The top-level flow run, followed by the nested ones.

    @property
    def innermost(self) -> UUID:
        return self._running[-1]

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        """Poll for cancellation while the top-level flow runs, and close any flow runs left open before or after."""
        ended = threading.Event()
        self._close_last()
        threading.Thread(target=self._poll, args=[get_client(sync_client=True), ended], daemon=True).start()
        try:
            yield
        finally:
            ended.set()
            message = self._stop.reason and f"Stopped: {self._stop.reason}."
            self._close_last(Cancelled(message=message) if message else Crashed(message="Contact was lost."))

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Record the current flow run as running. Every flow enters this."""
        context = FlowRunContext.get()
        assert context is not None and context.flow_run is not None
        if not self._running:
            self._directory.update_state(flow_run=str(context.flow_run.id))
        self._running.append(context.flow_run.id)
        try:
            yield
        finally:
            self._running.pop()

    def notice_cancel(self, error: BaseException) -> None:
        """Request a stop if `error` is a cancellation, which Prefect may raise before the poll has seen it."""
        if isinstance(error, CancelledRun | Abort):
            self._stop.request(_CANCELLED)

    def wait_for_server(self) -> None:
        deadline = time.monotonic() + _OUTAGE_SECONDS
        while True:
            with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
                client.hello()
                return
            if time.monotonic() > deadline:
                raise PawlError("The Prefect server has not come back. The same command continues the run.")
            self._stop.check()
            time.sleep(0.5)

    def _poll(self, client: SyncPrefectClient, ended: threading.Event) -> None:
        with client:
            while not ended.wait(_POLL_SECONDS):
                with contextlib.suppress(httpx.HTTPError):
                    wanted = FlowRunFilter.model_validate({"id": {"any_": list(self._running)}})
                    states = (run.state for run in client.read_flow_runs(flow_run_filter=wanted))
                    if any(state and (state.is_cancelling() or state.is_cancelled()) for state in states):
                        self._stop.request(_CANCELLED)

    def _close_last(self, state: State | None = None) -> None:
        if last := self._directory.read_state().flow_run:
            close_abandoned(last, state)


def close_abandoned(flow_run_id: str, state: State | None = None) -> None:
    """Close a flow run and its children, by default as crashed. This only tidies the UI, so an outage is ignored."""
    state = state or Crashed(message="Its driver died. The run was continued in another flow run.")
    with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
        _close(client, {"id": {"any_": [flow_run_id]}}, state)
        _close(client, {"parent_flow_run_id": {"any_": [flow_run_id]}}, state)


def _close(client: SyncPrefectClient, which: dict[str, object], state: State) -> None:
    for run in client.read_flow_runs(flow_run_filter=FlowRunFilter.model_validate(which | {"state": _OPEN})):
        _close(client, {"parent_flow_run_id": {"any_": [run.id]}}, state)
        if state.is_crashed():  # A driver that is alive reports its own tasks, with some delay.
            tasks = TaskRunFilter.model_validate({"flow_run_id": {"any_": [run.id]}, "state": _OPEN})
            for task in client.read_task_runs(task_run_filter=tasks):
                client.set_task_run_state(task.id, state.fresh_copy(), force=True)
        client.set_flow_run_state(run.id, state.fresh_copy(), force=True)
