"""The process of the local Prefect server, started with the arguments HOST PORT DATABASE.

It starts faster than `prefect server start`, which loads every command and every migration each time.
"""

import asyncio
import gc
import os
import socket
import sqlite3
import sys
import zlib
from contextlib import closing, suppress
from datetime import timedelta
from functools import partial
from http.client import HTTPConnection, HTTPException
from importlib.metadata import version
from unittest.mock import patch

import uvicorn

from pawl.infra.process import garbage
from pawl.infra.services.auth_guard import Guard, shared_socket
from pawl.infra.services.local_server import CREDENTIAL_VARIABLE
from pawl.infra.services.prefect_server import HEALTH_PATH

_INTERVAL = timedelta(seconds=2)


def serve(host: str, port: int, database: str) -> None:
    garbage.begin_starting()
    # The release that last migrated the database is stored in the database, so the two cannot get out of step.
    release = zlib.crc32(version("prefect").encode()) >> 1
    is_migrated = _pragma(database, "user_version") == (release,)
    os.environ["PREFECT_SERVER_DATABASE_MIGRATE_ON_START"] = str(not is_migrated)
    os.environ["PREFECT_API_AUTH_STRING"] = os.environ[CREDENTIAL_VARIABLE]  # The server also calls itself.
    from prefect.server.api import background_workers
    from prefect.server.api.server import create_app

    # Prefect's background worker has no setting for its interval, and would wake eight times a second during training.
    worker = partial(background_workers.Worker, minimum_check_interval=_INTERVAL, scheduling_resolution=_INTERVAL)
    slow_worker = patch.object(background_workers, "Worker", worker)

    class Server(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)
            if self.started and not is_migrated:
                _pragma(database, f"user_version = {release}")
            if self.started:
                await asyncio.to_thread(_warm_up, host, port)
            gc.freeze()
            gc.enable()

    with slow_worker, garbage.collecting_seldom():
        Server(uvicorn.Config(Guard(create_app(), HEALTH_PATH), log_level="warning")).run([shared_socket(host, port)])


def _warm_up(host: str, port: int) -> None:
    """Send the first requests, which build the routes and database mappers, before the run's flow needs them."""
    with suppress(OSError, HTTPException), closing(HTTPConnection(host, port, timeout=60)) as connection:
        for method, path, body in (("GET", "/api/hello", None), ("POST", "/api/flow_runs/filter", '{"limit": 1}')):
            connection.request(method, path, body, {"Authorization": f"Bearer {os.environ[CREDENTIAL_VARIABLE]}"})
            connection.getresponse().read()


def _pragma(database: str, text: str) -> object:
    with closing(sqlite3.connect(database, timeout=60)) as connection:
        return connection.execute(f"PRAGMA {text}").fetchone()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]), sys.argv[3])
