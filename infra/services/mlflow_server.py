"""The location of MLflow's store, and the local server that shows it."""

import os
from pathlib import Path
from urllib.parse import urlsplit

from pawl.components.core.home import pawl_home, private_folder
from pawl.infra.process.entry_points import EntryPoint
from pawl.infra.process.environment import NO_TELEMETRY
from pawl.infra.services.local_server import LOOPBACK, LocalServer, ServerLaunch, is_served_from, running_url

MLFLOW_PORT = 5000
HEALTH_PATH = "/health"


def mlflow_folder() -> Path:
    return pawl_home() / "mlflow"


def local_artifacts() -> Path:
    return mlflow_folder() / "artifacts"


def tracking_uri(chosen: str | None = None) -> str:
    """Return the store that a recipe has chosen, or else the one in `MLFLOW_TRACKING_URI`, or else the local one."""
    named = chosen or os.environ.get("MLFLOW_TRACKING_URI")
    if named and not is_served_from(mlflow_folder(), named):
        return named
    return f"sqlite:///{mlflow_folder() / 'mlflow.db'}"


def external_mlflow_ui(chosen: str | None = None) -> str | None:
    """Return the address of the user's MLflow server without its password, or None if the store is not a server."""
    url = urlsplit(tracking_uri(chosen))
    if url.scheme not in ("http", "https"):
        return None
    return url._replace(netloc=url.netloc.rpartition("@")[2]).geturl().rstrip("/")


def mlflow_ui(chosen: str | None) -> str:
    """Return the address of the MLflow UI, or the address that it will have once `pawl ui` runs."""
    return external_mlflow_ui(chosen) or running_url(mlflow_folder()) or f"http://{LOOPBACK}:{MLFLOW_PORT}"


def local_mlflow() -> LocalServer:
    """Return the local MLflow server, which only the UI needs: a run writes to the database directly."""

    def launch(port: int) -> ServerLaunch:
        settings = {"MLFLOW_TRACKING_URI": store, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        environment = {**os.environ, **NO_TELEMETRY, **settings, "PAWL_HOME": str(pawl_home())}
        return EntryPoint.MLFLOW_APP.command(LOOPBACK, port), environment

    store = tracking_uri()
    if store.startswith("sqlite:///"):  # The server runs in another folder, so the path must be absolute.
        store = f"sqlite:///{Path(store.removeprefix('sqlite:///')).absolute()}"
    return LocalServer("MLflow", private_folder("mlflow"), MLFLOW_PORT, HEALTH_PATH, launch)
