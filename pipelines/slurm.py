"""Submit a run to Slurm."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from pawl.components.errors import InputError
from pawl.components.handles import Listener
from pawl.components.storage.files import write_atomically
from pawl.infra import slurm
from pawl.infra.secrets import require_no_secret
from pawl.infra.slurm import SlurmOptions
from pawl.pipelines.recipe_source import RecipeSource, default_run_dir, resolve_for_job, short_text

__all__ = ["SlurmOptions", "run"]


def run(
    recipe: RecipeSource,
    *overrides: str,
    run_dir: str | os.PathLike[str] | None = None,
    options: SlurmOptions = SlurmOptions(),  # noqa: B008 (frozen)
    dry_run: bool = False,
    listener: Listener = lambda event: None,
) -> dict[str, Any]:
    """The job's files and logs go into a folder beside the run directory, and both must be on shared storage.

    Returns the `job_id`, `run_dir`, `log`, `script` and `command`. A `dry_run` writes and submits nothing.
    """
    resolved, directory = (
        resolve_for_job(recipe, overrides, listener),
        Path(os.path.normpath(Path(run_dir or default_run_dir(recipe)).absolute())),
    )
    if "{hash}" in str(directory) or not directory.name:
        raise InputError("--run-dir: a job needs a directory with a name, and without {hash}")
    folder = directory.with_name(f"{directory.name}.slurm")
    python = options.python or ("python" if options.container else sys.executable)
    script = slurm.batch_script(folder, Path.cwd(), python, options)
    command = slurm.sbatch_command(directory.name, folder, resolved.resources, options)
    require_no_secret(script + " ".join(command), "The job")
    result = {"job_id": None, "run_dir": str(directory), "log": None, "script": script, "command": command}
    if dry_run:
        return result
    if shutil.which("sbatch") is None:
        raise InputError("sbatch is not on the PATH: submit from a login node of the cluster.")
    _require_no_job(folder)
    job = {"run_dir": str(directory), "project": str(Path.cwd()), "interface": options.interface}
    job["gpus"] = str(resolved.resources.gpus_per_node)
    for name, text in {
        slurm.RECIPE_FILE: short_text(resolved),
        slurm.JOB_FILE: json.dumps(job),
        slurm.SCRIPT_FILE: script,
    }.items():
        write_atomically(folder / name, text.encode())
    submitted = subprocess.run(command, capture_output=True, text=True)
    if submitted.returncode:
        raise InputError(f"Slurm did not take the job. {submitted.stderr.strip()}")
    job_id = submitted.stdout.strip().partition(";")[0]
    write_atomically(folder / "id", job_id.encode())
    return result | {"job_id": job_id, "log": str(folder / slurm.LOG_FILE.replace("%j", job_id))}


def _require_no_job(folder: Path) -> None:
    """A second one would change the files that the first reads when it is requeued."""
    if (folder / "id").exists():
        job_id = (folder / "id").read_text()
        if subprocess.run(["squeue", "--noheader", "--me", f"--jobs={job_id}"], capture_output=True).stdout.strip():
            raise InputError(f"Job {job_id} has this run already. Cancel it first: scancel {job_id}")
