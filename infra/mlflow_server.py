"""Where MLflow keeps runs when `MLFLOW_TRACKING_URI` names no other place, and the server that shows them."""

import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from pawl.components.home import pawl_home
from pawl.infra.environment import NO_TELEMETRY
from pawl.infra.local_server import LOOPBACK, Launch, LocalServer, running_url

MLFLOW_PORT = 5000


def mlflow_folder() -> Path:
    return pawl_home() / "mlflow"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"sqlite:///{mlflow_folder() / 'mlflow.db'}"


def external_mlflow_ui() -> str | None:
    return tracking_uri() if tracking_uri().startswith(("http://", "https://")) else None


def mlflow_ui() -> str:
    """Where the UI is, or will be once `pawl ui` runs."""
    if external := external_mlflow_ui():
        return urlsplit(external)._replace(netloc=urlsplit(external).netloc.rpartition("@")[2]).geturl().rstrip("/")
    return running_url(mlflow_folder()) or f"http://{LOOPBACK}:{MLFLOW_PORT}"


def local_mlflow() -> LocalServer:
    """Only for looking. A run writes to the database directly and needs no server."""

    def launch(port: int) -> Launch:
        command = [sys.executable, "-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(port), "--workers", "1"]
        settings = {"MLFLOW_BACKEND_STORE_URI": tracking_uri(), "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
        return Launch(command, {**os.environ, **NO_TELEMETRY, **settings})

    return LocalServer("MLflow", mlflow_folder(), MLFLOW_PORT, "/health", launch)
