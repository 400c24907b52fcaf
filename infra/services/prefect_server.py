"""The Prefect server that a run reports to: the one that Prefect's settings name, or a local one on SQLite."""

import os
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from pawl.components.core.home import pawl_home, private_folder
from pawl.components.errors import InputError, brief
from pawl.infra.process.entry_points import EntryPoint
from pawl.infra.process.environment import NO_TELEMETRY
from pawl.infra.services.local_server import LOOPBACK, LocalServer, ServerLaunch, is_served_from, loopback_origin

PREFECT_PORT = 4200
HEALTH_PATH = "/api/health"
# These services poll the database for things that neither a run nor a served deployment has.
_IDLE_SERVICES = ("LATE_RUNS", "FOREMAN", "PAUSE_EXPIRATIONS", "REPOSSESSOR", "TRIGGERS", "CLEANUP_RECONCILER")
_RECORDING_SECONDS = 15


def local_prefect() -> LocalServer:
    folder = private_folder("prefect")

    def launch(port: int) -> ServerLaunch:
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        settings = {
            "PREFECT_HOME": str(folder),
            "PREFECT_API_URL": f"http://{LOOPBACK}:{port}/api",
            "PREFECT_SERVER_UI_API_URL": "/api",
            "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
            "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
            "PREFECT_SERVER_CORS_ALLOWED_ORIGINS": f"http://{LOOPBACK}:{port}",
            "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
            "PREFECT_SERVER_MEMOIZE_BLOCK_AUTO_REGISTRATION": "false",
            # Written one at a time, task events hold SQLite's lock so often that a step waits seconds for it.
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "500",
            "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "2",
            # The event feed would only repeat the states that are recorded, with several rows for each.
            "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_ENABLED": "false",
            "PREFECT_SERVER_SERVICES_SCHEDULER_RECENT_DEPLOYMENTS_LOOP_SECONDS": "15",
            **{f"PREFECT_SERVER_SERVICES_{name}_ENABLED": "false" for name in _IDLE_SERVICES},
        }
        command = EntryPoint.PREFECT_APP.command(LOOPBACK, port, folder / "prefect.db")
        return command, inherited | NO_TELEMETRY | settings

    return LocalServer("Prefect", folder, PREFECT_PORT, HEALTH_PATH, launch)


def chosen_prefect() -> AbstractContextManager[LocalServer | None]:
    """Return a context that starts or joins the local server, or that yields None if the user has a server."""
    return nullcontext() if external_prefect_api() else local_prefect()


def external_prefect_api() -> str | None:
    """Return the API in `PREFECT_API_URL` or in Prefect's profile, unless that is the local server's."""
    url = os.environ.get("PREFECT_API_URL") or _api_in_files()
    return url if url and not is_served_from(pawl_home() / "prefect", url) else None


def external_prefect_ui() -> str | None:
    if not external_prefect_api():
        return None
    from prefect.settings import Settings

    return Settings().ui_url


def _api_in_files() -> str | None:
    """Return the API URL in Prefect's settings files. Prefect is slow to import, so the files are searched first."""
    home = os.environ.get("PREFECT_HOME") or "~/.prefect"
    profiles = Path(os.environ.get("PREFECT_PROFILES_PATH") or f"{home}/profiles.toml").expanduser()
    files = profiles, Path(".env"), Path("pyproject.toml")
    if not any(map(_mentions_prefect, files)) and not Path("prefect.toml").is_file():
        return None
    from prefect.settings import Settings

    url = Settings().api.url
    # Prefect's guides put its usual address into the profile, where it stays when no server runs.
    if url and loopback_origin(url) == f"http://{LOOPBACK}:{PREFECT_PORT}":
        with suppress(OSError), socket.create_server((LOOPBACK, PREFECT_PORT)):
            return None
    return url


def _mentions_prefect(file: Path) -> bool:
    try:
        text = file.read_bytes().lower() if file.is_file() else b""
    except OSError:
        return False
    return b"prefect_" in text or b"tool.prefect" in text


@contextmanager
def reporting_to(server: LocalServer | None) -> Iterator[str]:
    """Send the block's flow runs to `server`, or to the user's server if that is None. Yield the UI's address."""
    from prefect import settings

    if server is None:
        named = settings.Settings()  # Read afresh, since the environment may have changed after Prefect's import.
        given = {
            settings.PREFECT_API_URL: named.api.url,
            settings.PREFECT_API_KEY: named.api.key,
            settings.PREFECT_API_AUTH_STRING: named.api.auth_string,
        }
        with settings.temporary_settings({name: value for name, value in given.items() if value}):
            _require_answer()
            yield str(named.ui_url)
        return
    server.wait_until_ready()
    local: dict[Any, object] = {
        settings.PREFECT_API_URL: f"{server.url}/api",
        settings.PREFECT_API_AUTH_STRING: server.credential,
        settings.PREFECT_CLIENT_CSRF_SUPPORT_ENABLED: False,  # Otherwise each step asks for an unused token.
    }
    with settings.temporary_settings(local):
        try:
            yield server.url
        finally:
            _flush_to_server()  # The server may be about to stop.


def _require_answer() -> None:
    from httpx import HTTPStatusError
    from prefect import get_client

    source = "PREFECT_API_URL" if os.environ.get("PREFECT_API_URL") else "PREFECT_API_URL in `prefect config view`"
    try:
        with get_client(sync_client=True) as client:
            client.hello()
    except Exception as error:
        if isinstance(error, HTTPStatusError) and error.response.status_code in (401, 403):
            raise InputError(
                f"{source}: that server wants its credential, in PREFECT_API_AUTH_STRING or PREFECT_API_KEY"
            ) from None
        raise InputError(f"{source}: no Prefect server answers there ({brief(error)})") from None


def _flush_to_server() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    # In a thread that has an event loop, as a notebook's does, `drain_all` returns a coroutine and does not wait.
    with ThreadPoolExecutor(1) as thread:
        for worker in (EventsWorker, APILogWorker):
            thread.submit(worker.drain_all, timeout=_RECORDING_SECONDS).result()
