"""Talking to the API server through kubectl, which knows the user's credentials and their plug-ins."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from pawl.components.errors import InputError, PawlError
from pawl.infra.kubernetes.manifests import Manifest
from pawl.infra.kubernetes.settings import Infrastructure


class Kubectl:
    def __init__(self, infra: Infrastructure) -> None:
        if shutil.which("kubectl") is None:
            raise InputError("kubectl is not installed: see https://kubernetes.io/docs/tasks/tools/")
        self._command = [
            "kubectl",
            f"--namespace={infra.namespace}",
            *[f"--context={infra.context}"] * bool(infra.context),
        ]

    def apply(self, manifests: Sequence[Manifest], dry_run: bool = False) -> None:
        """An unknown field is an error. On the server's side, as a client's would copy the code into an annotation."""
        options = ["--server-side", "--force-conflicts", "--field-manager=pawl", "--validate=strict"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        self._run("apply", *options, *["--dry-run=server"] * dry_run, "--filename=-", given=listed)

    def get(self, kind: str, name: str) -> Manifest | None:
        return json.loads(self._run("get", kind, name, "--ignore-not-found", "--output=json") or "null")

    def exists(self, kind: str, name: str) -> bool | None:
        """None if the user may not look."""
        try:
            return bool(self._run("get", kind, name, "--ignore-not-found", "--output=name"))
        except PawlError as error:
            if "Forbidden" in str(error):
                return None
            raise

    def find(self, kinds: str, selector: str) -> list[Any]:
        return json.loads(self._run("get", kinds, f"--selector={selector}", "--output=json"))["items"]

    def delete(self, *what: str) -> list[str]:
        return [x for x in self._run("delete", *what, "--ignore-not-found", "--output=name").split() if "/" in x]

    def show_logs(self, selector: str, follow: bool) -> None:
        options = [f"--selector={selector}", "--tail=-1", "--prefix", "--max-log-requests=1024", *["--follow"] * follow]
        if subprocess.run([*self._command, "logs", *options]).returncode:
            raise PawlError("kubectl could not get the logs.")

    def _run(self, *arguments: str, given: str = "") -> str:
        result = subprocess.run([*self._command, *arguments], input=given, capture_output=True, text=True)
        if not result.returncode:
            return result.stdout
        message = result.stderr.strip()
        if "no matches for kind" in message or "doesn't have a resource type" in message:
            raise InputError(f"KubeRay is not installed in this cluster. {message}")
        is_ours = any(sign in message for sign in ("is invalid", "field not declared", "unknown field", "NotFound"))
        raise (InputError if is_ours else PawlError)(f"kubectl {arguments[0]}: {message}")
