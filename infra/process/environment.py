"""The environment variables that turn off telemetry and quieten the libraries that Pawl uses."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
}
_DEFAULTS = {
    # Prefect's UI gets the log lines, and the terminal gets Pawl's own progress.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # Ray would hold back a worker's repeated lines, and print a note about that.
    "RAY_DEDUP_LOGS": "0",
    # MLflow would otherwise spend minutes on each call to a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}
# A server answers an upload only once it has passed the file, of up to 5 GB, on to its own store.
_FOR_TRANSFERS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "7", "MLFLOW_HTTP_REQUEST_TIMEOUT": "1800"}


def prepare_environment() -> None:
    """Call before importing Prefect, Ray, MLflow or the Hub client, which read their settings on import."""
    os.environ.update(NO_TELEMETRY)
    quieten_imports()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if "127.0.0.1" not in bypassed and bypassed != "*":
        os.environ["no_proxy"] = f"{bypassed},127.0.0.1".lstrip(",")


@contextmanager
def patient_mlflow() -> Iterator[None]:
    """Give MLflow's requests the time that a model's files need, unless the user has chosen the limits."""
    raised = {name: value for name, value in _FOR_TRANSFERS.items() if os.environ.get(name) == _DEFAULTS[name]}
    os.environ.update(raised)
    try:
        yield
    finally:
        os.environ.update({name: _DEFAULTS[name] for name in raised})


def quieten_imports() -> None:
    """Hide torchao's warnings about kernels that Pawl does not use. transformers imports it if it is installed.

    In a notebook, also hide Ray's and tqdm's advice to install ipywidgets, which Pawl's progress does not need.
    """
    warnings.filterwarnings("ignore", "IProgress not found")
    for name in ("torchao", "torch.utils._pytree", "ray.widgets.util"):
        logging.getLogger(name).addFilter(_is_of_interest)


def _is_of_interest(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in ("Failed to load", "is an Enum subclass", "ipywidgets"))


def runs_here() -> bool:
    """Return whether a run's workers would be on this machine and not on a cluster."""
    ray = sys.modules.get("ray")
    return not os.environ.get("RAY_ADDRESS") and not (ray and ray.is_initialized())
