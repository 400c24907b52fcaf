"""The Prefect server that a run reports to: the one in `PREFECT_API_URL`, or a local one on SQLite."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from pawl.components.errors import InputError, brief
from pawl.components.home import pawl_home
from pawl.infra.environment import NO_TELEMETRY
from pawl.infra.local_server import LOOPBACK, Launch, LocalServer

PREFECT_PORT = 4200
# These poll the database for things that neither a run nor a served deployment has.
_IDLE_SERVICES = ("LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "REPOSSESSOR", "TRIGGERS")
_RECORDING_SECONDS = 15


def local_prefect() -> LocalServer:
    folder = pawl_home() / "prefect"

    def launch(port: int) -> Launch:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        settings = {
            "PREFECT_HOME": str(folder),
            "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK}:{port}",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            # Written one at a time, task events hold SQLite's lock so often that a step waits seconds for it.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "2",
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_BATCH_SIZE": "500",
            **{f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _IDLE_SERVICES},
        }
        start = ["prefect", "server", "start", "--host", LOOPBACK, "--port", str(port)]
        command = [sys.executable, "-P", "-m", "pawl.infra.garbage", *start]
        return Launch(command, inherited | NO_TELEMETRY | settings)

    return LocalServer("Prefect", folder, PREFECT_PORT, "/api/health", launch)


def external_prefect_ui() -> str | None:
    api_url = os.environ.get("PREFECT_API_URL")
    return api_url and (os.environ.get("PREFECT_UI_URL") or api_url.rstrip("/").removesuffix("/api"))


@contextmanager
def reporting_to(server: LocalServer | None) -> Iterator[str]:
    """Send the block's flow runs to the local server, or to `PREFECT_API_URL` if there is none. Yields the UI."""
    from prefect import get_client
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker
    from prefect.settings import PREFECT_API_URL, temporary_settings

    if server is not None:
        server.wait_until_ready()
    api_url = f"{server.url}/api" if server else os.environ["PREFECT_API_URL"]
    with temporary_settings({PREFECT_API_URL: api_url}):
        try:
            if server is None:
                with get_client(sync_client=True) as client:
                    client.hello()
        except Exception as error:
            raise InputError(f"PREFECT_API_URL: no Prefect server answers there ({brief(error)})") from None
        try:
            yield server.url if server else str(external_prefect_ui())
        finally:
            if server is not None:  # It may be about to stop.
                EventsWorker.drain_all(timeout=_RECORDING_SECONDS)
                APILogWorker.drain_all(timeout=_RECORDING_SECONDS)
