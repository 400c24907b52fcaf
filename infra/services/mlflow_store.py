"""The client for MLflow's tracking store."""

from mlflow import MlflowClient

from pawl.components.core import locks
from pawl.components.core.home import private_folder
from pawl.infra.services.mlflow_server import tracking_uri


def connect(chosen: str | None = None) -> MlflowClient:
    """Open the store that a recipe has chosen, or else the default one."""
    with locks.lock(private_folder("mlflow") / "create.lock"):  # Two runs must not both create the tables.
        return MlflowClient(tracking_uri(chosen))
