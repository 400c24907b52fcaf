"""The modules that schedulers and services start with `python -m`."""

import sys
from enum import StrEnum


class EntryPoint(StrEnum):
    """A module path. Callers cannot use `__name__`, as these are heavy or in a higher layer, so a test checks them."""

    CLI = "pawl.cli"
    KUBERNETES_ENTRY = "pawl.pipelines.kubernetes_entry"  # Submitted jobs hold this path and the next.
    SLURM_TASK = "pawl.pipelines.slurm_task"
    SUPERVISOR = "pawl.infra.services.supervisor"
    FORK_SERVER = "pawl.infra.driver.fork_server"
    PREFECT_APP = "pawl.infra.services.prefect_app"
    MLFLOW_APP = "pawl.infra.services.mlflow_app"

    def command(self, *arguments: object, python: str = sys.executable) -> list[str]:
        """Return the command that runs the module. `-P` keeps files in the current folder from shadowing imports."""
        return [python, "-P", "-m", self.value, *map(str, arguments)]
