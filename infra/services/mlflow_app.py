"""The process of the local MLflow server, started with the arguments HOST PORT.

It serves the same app as `mlflow server`, because that command cannot put a guard in front of the app.
"""

import os
import sys

import uvicorn
from mlflow.server import constants

from pawl.infra.services.auth_guard import Guard, shared_socket
from pawl.infra.services.mlflow_server import HEALTH_PATH, local_artifacts, mlflow_folder
from pawl.infra.services.mlflow_store import connect


def serve(host: str, port: int) -> None:
    store = connect(None).tracking_uri
    os.environ |= {
        constants.BACKEND_STORE_URI_ENV_VAR: store,
        constants.REGISTRY_STORE_URI_ENV_VAR: store,
        # Runs use no server. With a folder here, they can still write to an experiment that was created in the UI.
        constants.ARTIFACT_ROOT_ENV_VAR: local_artifacts().as_uri(),
        constants.SERVE_ARTIFACTS_ENV_VAR: "true",
        constants.ARTIFACTS_DESTINATION_ENV_VAR: str(mlflow_folder() / "mlartifacts"),
    }
    from mlflow.server.fastapi_app import app
    from mlflow.server.handlers import initialize_backend_stores

    initialize_backend_stores()
    uvicorn.Server(uvicorn.Config(Guard(app, HEALTH_PATH), log_level="warning")).run([shared_socket(host, port)])


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
