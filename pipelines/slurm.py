"""Submission of a run to Slurm."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from pawl.components.core.handles import Listener
from pawl.components.core.secret_checks import require_no_secret
from pawl.components.errors import InputError
from pawl.components.recipe.overrides import Override
from pawl.components.runs.stored_recipes import refuse_takeover
from pawl.components.storage.outputs import OutputFile
from pawl.components.storage.run_directory import RunDirectory
from pawl.infra.schedulers import slurm
from pawl.infra.schedulers.slurm import SlurmOptions
from pawl.pipelines.launch import recipe_source


def run(
    recipe: recipe_source.RecipeSource,
    *overrides: Override,
    run_dir: str | os.PathLike[str] | None = None,
    options: SlurmOptions = SlurmOptions(),  # noqa: B008 (frozen)
    dry_run: bool = False,
    listener: Listener = lambda event: None,
) -> dict[str, Any]:
    """Submit a job that requeues itself until the run has finished.

    The job's files and logs go into a folder beside the run directory, and both must be on shared storage.
    Return the `job_id`, `run_dir`, `log`, `script` and `command`. A `dry_run` writes and submits nothing.
    """
    resolved = recipe_source.resolve_for_job(recipe, overrides, listener)
    directory = Path(os.path.normpath(Path(run_dir or recipe_source.default_run_dir(recipe)).absolute()))
    if "{hash}" in str(directory) or not directory.name:
        raise InputError("a job needs a directory with a name, and without {hash}", key="--run-dir")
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
    origin = recipe_source.recipe_origin(recipe, directory, is_default_dir=not run_dir)
    refuse_takeover(RunDirectory(directory), origin)
    job = {
        "run_dir": str(directory),
        "project": str(Path.cwd()),
        "interface": options.interface,
        "gpus": str(resolved.resources.gpus_per_node),
        "variables": origin.as_variables(),
    }
    recipe_text = recipe_source.short_text(resolved)
    # The job file goes first, since it marks the folder as Pawl's.
    texts = {slurm.JOB_FILE: json.dumps(job), slurm.RECIPE_FILE: recipe_text, slurm.SCRIPT_FILE: script}
    files = {name: OutputFile(folder / name, "--run-dir", _is_in_job_folder) for name in (*texts, "id")}
    for file in files.values():
        file.check()
    _require_no_job(folder)
    for name, text in texts.items():
        files[name].write(text.encode())
    submitted = subprocess.run(command, capture_output=True, text=True)
    if submitted.returncode:
        raise InputError(f"Slurm did not take the job. {submitted.stderr.strip()}")
    job_id = submitted.stdout.strip().partition(";")[0]
    files["id"].write(job_id.encode())
    return result | {"job_id": job_id, "log": str(folder / slurm.LOG_FILE.replace("%j", job_id))}


def _is_in_job_folder(file: Path) -> bool:
    """Return whether a file is in a folder that an earlier submission created."""
    try:
        return {"run_dir", "project", "gpus"} <= set(json.loads(file.with_name(slurm.JOB_FILE).read_bytes()))
    except (OSError, ValueError, TypeError):
        return False


def _require_no_job(folder: Path) -> None:
    """Refuse a second job for one run. It would change the files that the first job reads when it is requeued."""
    if (folder / "id").exists():
        job_id = (folder / "id").read_text()
        if subprocess.run(["squeue", "--noheader", "--me", f"--jobs={job_id}"], capture_output=True).stdout.strip():
            raise InputError(f"Job {job_id} has this run already. Cancel it first: scancel {job_id}")
