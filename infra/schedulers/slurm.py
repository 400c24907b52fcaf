"""Pure functions that build a run's Slurm batch script and its `sbatch` command."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pawl.components.config.schema import ResourceSettings
from pawl.components.errors import InputError
from pawl.infra.process.entry_points import EntryPoint

JOB_FILE, RECIPE_FILE, SCRIPT_FILE, LOG_FILE = "job.json", "recipe.yaml", "job.sh", "log-%j.txt"
STOPPED = 75  # The exit status of a run that stopped early and can continue.
_TIME = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")
_SPARE_SECONDS = 10  # Time kept for requeueing, which Slurm does not do for a job that has run out of time.
_SCRIPT = """\
#!/bin/bash
# Trains until the time limit is near, then saves and queues itself again. It is started by `pawl slurm run`.
folder={folder}
export PAWL_ATTEMPT="$folder/attempt-$SLURM_JOB_ID-${{SLURM_RESTART_COUNT:-0}}"
mkdir -p "$PAWL_ATTEMPT"
# Only this shell gets the signal. A file passes it on, into containers too, and leaves Ray alone.
trap 'touch "$PAWL_ATTEMPT/stop"' USR1
export RAY_AUTH_TOKEN="${{RAY_AUTH_TOKEN:-$(od -An -N32 -tx1 /dev/urandom | tr -d ' \\n')}}"

srun --ntasks-per-node=1 --cpu-bind=none ${{SLURM_CPUS_PER_TASK:+"--cpus-per-task=$SLURM_CPUS_PER_TASK"}} \\
    {command} &
step=$!
wait $step
status=$?
if [ -e "$PAWL_ATTEMPT/stop" ]; then
    for _ in $(seq {patience}); do kill -0 $step 2> /dev/null && sleep 1; done
    # If saving takes too long, the journal still has every step.
    if kill -0 $step 2> /dev/null; then status={stopped}; else wait $step; status=$?; fi
fi
if [ $status = {stopped} ] && [ "${{SLURM_RESTART_COUNT:-0}}" -lt {requeues} ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
"""


@dataclass(frozen=True)
class SlurmOptions:
    """The options of `pawl slurm run`."""

    time: str = "4:00:00"  # The limit of one allocation, in any of Slurm's forms.
    save_seconds: int = 300  # The run is asked to save and stop this long before the limit.
    max_requeues: int = 100
    partition: str | None = None
    account: str | None = None
    container: str | None = None
    runtime: Literal["pyxis", "apptainer"] = "pyxis"
    mounts: Sequence[str] = ()  # Folders that the container sees, besides the project and the run's.
    python: str | None = None  # The nodes' interpreter. Default: this one, or the container's.
    interface: str | None = None  # The network interface between nodes. Default: that of the host name.
    sbatch: Sequence[str] = ()  # More options for sbatch, which take precedence over Pawl's.

    def __post_init__(self) -> None:
        if not _SPARE_SECONDS < self.save_seconds < min(_seconds(self.time), 65_536):
            raise InputError(f"--save-seconds ({self.save_seconds}) must be above {_SPARE_SECONDS} and within --time")
        if self.max_requeues < 0:
            raise InputError("--max-requeues cannot be negative")
        if self.mounts and not self.container:
            raise InputError("--mount is for a --container")
        if stray := [option for option in self.sbatch if not option.startswith("-")]:
            raise InputError(f"--sbatch takes whole options, as in --sbatch=--qos=high, not {stray[0]!r}")


def batch_script(folder: Path, project: Path, python: str, options: SlurmOptions) -> str:
    """Return the script that starts a task on each node, and requeues the job if it stopped at the time limit."""
    command = EntryPoint.SLURM_TASK.command(folder / JOB_FILE, python=python)
    if options.container:
        mounts = dict.fromkeys(map(str, [project, folder.parent, *(project / mount for mount in options.mounts)]))
        if odd := [mount for mount in mounts if re.search("[,:]", mount)]:
            raise InputError(f"{odd[0]} cannot be mounted in a container: it has a comma or a colon")
        pairs = ",".join(f"{mount}:{mount}" for mount in mounts)
        if options.runtime == "pyxis":
            command = [f"--container-image={options.container}", f"--container-mounts={pairs}", *command]
        else:
            command = ["apptainer", "exec", "--nv", f"--bind={pairs}", options.container, *command]
    numbers = {"patience": options.save_seconds - _SPARE_SECONDS, "requeues": options.max_requeues, "stopped": STOPPED}
    return _SCRIPT.format(folder=shlex.quote(str(folder)), command=shlex.join(command), **numbers)


def sbatch_command(name: str, folder: Path, resources: ResourceSettings, options: SlurmOptions) -> list[str]:
    """Return the `sbatch` command. Options are arguments, since Slurm parses `#SBATCH` lines by its own rules."""
    if "\\" in str(folder):
        raise InputError(f"{folder}: Slurm cannot write a log in a folder with a backslash")
    values = {
        "job-name": name,
        "nodes": resources.nodes,
        "ntasks-per-node": 1,
        "gpus-per-node": resources.gpus_per_node,
        "time": options.time,
        "signal": f"B:USR1@{options.save_seconds}",
        "partition": options.partition,
        "account": options.account,
        "output": f"{str(folder).replace('%', '%%')}/{LOG_FILE}",
        "open-mode": "append",
    }
    command = ["sbatch", "--parsable", "--requeue"]
    if not any(option.startswith(("--cpus-per", "-c", "--oversubscribe")) for option in options.sbatch):
        command.append("--exclusive")
        if not any(option.startswith("--mem") and "-bind" not in option for option in options.sbatch):
            command.append("--mem=0")  # --exclusive gives all of a node's cores, but only a default amount of memory.
    command += [f"--{key}={value}" for key, value in values.items() if value]
    return [*command, *options.sbatch, str(folder / SCRIPT_FILE)]


def _seconds(text: str) -> int:
    if not (found := _TIME.fullmatch(text)):
        raise InputError(f"--time must look like 30, 4:00:00 or 2-00:00:00, not {text!r}")
    days, parts = found[1], [int(part) for part in found.groups()[1:] if part]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86_400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
