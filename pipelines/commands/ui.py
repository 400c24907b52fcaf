"""The command that serves the Prefect and MLflow UIs, and the notes that say how to open them."""

import shlex
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

import yaml

from pawl.components.core.handles import PrivateNote
from pawl.components.core.home import credential_file
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.process.environment import prepare_environment
from pawl.infra.services.local_server import LocalServer
from pawl.infra.services.mlflow_server import external_mlflow_ui, local_mlflow, tracking_uri
from pawl.infra.services.prefect_server import chosen_prefect, external_prefect_api, external_prefect_ui


@dataclass(frozen=True)
class Addresses:
    """The servers' addresses. A `_link` signs a browser in. A `_credential` is None for a server that you run."""

    prefect: str
    mlflow: str
    prefect_api: str
    prefect_link: str = field(repr=False)
    mlflow_link: str = field(repr=False)
    prefect_credential: str | None = field(repr=False)
    mlflow_credential: str | None = field(repr=False)

    @property
    def prefect_environment(self) -> dict[str, str]:
        """The variables with which Prefect's command, clients and workers reach the server."""
        credential = {"PREFECT_API_AUTH_STRING": self.prefect_credential} if self.prefect_credential else {}
        return {"PREFECT_API_URL": self.prefect_api} | credential

    @property
    def prefect_variables(self) -> str:
        """The Prefect variables as a prefix for a shell command, which reads the credential from its file."""
        credential = f" PREFECT_API_AUTH_STRING={_shell_credential('prefect')}" if self.prefect_credential else ""
        return f"PREFECT_API_URL={shlex.quote(self.prefect_api)}{credential}"

    @property
    def notes(self) -> list[PrivateNote]:
        """The lines that say how to open each UI and how to point a client at its server."""
        notes = [
            _sign_in_note("Prefect: ", self.prefect, self.prefect_link),
            _sign_in_note("MLflow:  ", self.mlflow, self.mlflow_link),
        ]
        clients = [self.prefect_variables] if self.prefect_credential else []
        if self.mlflow_credential:
            clients.append(f"MLFLOW_TRACKING_URI={self.mlflow} MLFLOW_TRACKING_TOKEN={_shell_credential('mlflow')}")
        if clients:
            notes.append(PrivateNote("\n  ".join(["Their commands and clients need these variables:", *clients])))
        return notes


@contextmanager
def ui() -> Iterator[Addresses]:
    """Serve the Prefect and MLflow UIs on loopback while the block runs, unless your settings name other servers."""
    prepare_environment()
    with chosen_prefect() as prefect, nullcontext() if external_mlflow_ui() else local_mlflow() as mlflow:
        for server in filter(None, (prefect, mlflow)):
            server.wait_until_ready()
        prefect_ui = prefect.url if prefect else str(external_prefect_ui())
        mlflow_ui = mlflow.url if mlflow else str(external_mlflow_ui())
        yield Addresses(
            prefect=prefect_ui,
            mlflow=mlflow_ui,
            prefect_api=f"{prefect.url}/api" if prefect else str(external_prefect_api()),
            prefect_link=prefect.sign_in_link if prefect else prefect_ui,
            mlflow_link=mlflow.sign_in_link if mlflow else mlflow_ui,
            prefect_credential=prefect.credential if prefect else None,
            mlflow_credential=mlflow.credential if mlflow else None,
        )


def _sign_in_note(label: str, address: str, link: str) -> PrivateNote:
    """Return a note that shows a UI's address in a log, and its sign-in link in a terminal."""
    hint = " (`pawl ui` in a terminal prints a link that signs in)" if link != address else ""
    return PrivateNote(f"{label}{address}{hint}", f"{label}{link}")


def prefect_note(address: str, server: LocalServer | None) -> PrivateNote:
    return _sign_in_note("Prefect UI: ", address, server.sign_in_link if server else address)


def where_to_look(run_dir: Path) -> dict[str, str]:
    """Return, for each UI, how to see a run that has ended."""
    chosen = yaml.safe_load(RunDirectory(run_dir).recipe_file.read_text())["logging"].get("mlflow_tracking_uri")
    store = "" if tracking_uri(chosen) == tracking_uri() else f"MLFLOW_TRACKING_URI={shlex.quote(chosen)} "
    return {
        "Prefect UI": external_prefect_ui() or "run `pawl ui` for a link",
        "MLflow UI": external_mlflow_ui(chosen) or f"run `{store}pawl ui` for a link",
    }


def _shell_credential(service: str) -> str:
    """Return a shell expression that reads a server's credential from its file."""
    return f'"$(cat {shlex.quote(str(credential_file(service)))})"'
