"""The program that a RayJob runs on its head: `python -m pawl.pipelines.kubernetes_entry FOLDER DIGEST`."""

import contextlib
import hashlib
import io
import json
import os
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import yaml

from pawl.components.core.files import replacing_folder
from pawl.components.errors import PawlError
from pawl.infra.process.entry_points import EntryPoint
from pawl.infra.schedulers.kubernetes.manifests import CODE_FILE, JOB_FILE, Job

_MOUNT_SECONDS = 300  # On a standing cluster the kubelet takes a minute or two to show a changed ConfigMap.


def prepare(folder: Path, digest: str) -> list[str]:
    """Unpack the project where every node sees it, change to it, and return the command that trains the run."""
    job = _mounted(folder, digest)
    project = Path(job.description["project"])
    if job.code and not project.is_dir():
        with replacing_folder(project) as draft, tarfile.open(fileobj=io.BytesIO(job.code)) as archive:
            archive.extractall(draft, filter="data")
    os.chdir(project)
    os.environ.update(job.description.get("variables", {}))
    with tempfile.NamedTemporaryFile("w", suffix=".yaml", delete=False, dir=tempfile.mkdtemp()) as recipe:
        yaml.safe_dump(job.description["recipe"], recipe)
    return EntryPoint.CLI.command("train", recipe.name, "--run-dir", job.description["run_dir"])


def _mounted(folder: Path, digest: str) -> Job:
    """Wait until the mounted ConfigMap holds the job that has this digest, and return that job."""
    deadline = time.monotonic() + _MOUNT_SECONDS
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError, ValueError):
            description = json.loads((folder / JOB_FILE).read_bytes())
            job = Job("", description, (folder / CODE_FILE).read_bytes() if description["code"] else None)
            if job.digest == digest and (not job.code or hashlib.sha256(job.code).hexdigest() == description["code"]):
                return job
        time.sleep(1)
    raise PawlError(f"{folder} does not hold this job's files. Submit it again.")


if __name__ == "__main__":
    try:
        command = prepare(Path(sys.argv[1]), sys.argv[2])
    except (PawlError, OSError) as error:
        sys.exit(f"pawl: {error}")
    os.execv(command[0], command)
