"""The process environment: where services keep their state, and that nothing phones home."""

import logging
import os
import sys

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DVC_NO_ANALYTICS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "RAY_USAGE_STATS_ENABLED": "0",
    "WANDB_ERROR_REPORTING": "false",
}
_DEFAULTS = {
    # Prefect's UI gets every log line, and the terminal gets Pawl's own progress.
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "CRITICAL",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_LOGGING_LEVEL": "ERROR",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    # MLflow would otherwise spend minutes on each call to a server that is down.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "1",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "20",
}


def prepare_environment() -> None:
    """Call before importing Prefect, Ray, MLflow or the Hub client, which read their settings on import."""
    os.environ.update(NO_TELEMETRY)
    quieten_imports()
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if os.environ.get("RAY_AUTH_TOKEN") or os.environ.get("RAY_AUTH_TOKEN_PATH"):  # Alone, Ray would ignore them.
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if "127.0.0.1" not in bypassed and bypassed != "*":
        os.environ["no_proxy"] = f"{bypassed},127.0.0.1".lstrip(",")


def quieten_imports() -> None:
    """transformers imports torchao wherever it is installed, and that complains of kernels that Pawl does not use."""
    for name in ("torchao", "torch.utils._pytree"):
        logging.getLogger(name).addFilter(_is_of_interest)


def _is_of_interest(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in ("Failed to load", "is an Enum subclass"))


def runs_here() -> bool:
    """Whether a run's workers would be on this machine, and not on a cluster."""
    ray = sys.modules.get("ray")
    return not os.environ.get("RAY_ADDRESS") and not (ray and ray.is_initialized())
