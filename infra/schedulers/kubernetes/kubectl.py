"""A client for the Kubernetes API server. It uses kubectl, which knows the user's credentials and their plug-ins."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from typing import Any

from pawl.components.errors import InputError, PawlError
from pawl.infra.schedulers.kubernetes.manifests import Manifest
from pawl.infra.schedulers.kubernetes.settings import Infrastructure


class Kubectl:
    def __init__(self, infra: Infrastructure) -> None:
        if shutil.which("kubectl") is None:
            raise InputError("kubectl is not installed: see https://kubernetes.io/docs/tasks/tools/")
        context = [f"--context={infra.context}"] if infra.context else []
        self._command = ["kubectl", f"--namespace={infra.namespace}", *context]

    def apply(self, manifests: Sequence[Manifest], dry_run: bool = False) -> None:
        """Apply manifests strictly and server-side. A client-side apply would copy the code into an annotation."""
        options = ["--server-side", "--force-conflicts", "--field-manager=pawl", "--validate=strict"]
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests})
        self._run("apply", *options, f"--dry-run={'server' if dry_run else 'none'}", "--filename=-", given=listed)

    def get(self, kind: str, name: str) -> Manifest | None:
        return json.loads(self._run("get", kind, name, "--ignore-not-found", "--output=json") or "null")

    def exists(self, kind: str, name: str) -> bool | None:
        """Return whether a resource exists, or None if the user is not allowed to read it."""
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
        command = [*self._command, "logs", f"--selector={selector}", "--tail=-1", "--prefix", "--max-log-requests=1024"]
        if subprocess.run([*command, "--follow"] if follow else command).returncode:
            raise PawlError("kubectl could not get the logs.")

    def _run(self, *arguments: str, given: str = "") -> str:
        result = subprocess.run([*self._command, *arguments], input=given, capture_output=True, text=True)
        if not result.returncode:
            return result.stdout
        message = result.stderr.strip()
        if "no matches for kind" in message or "doesn't have a resource type" in message:
            raise InputError(f"KubeRay is not installed in this cluster. {message}")
        is_input = any(sign in message for sign in ("is invalid", "field not declared", "unknown field", "NotFound"))
        raise (InputError if is_input else PawlError)(f"kubectl {arguments[0]}: {message}")
