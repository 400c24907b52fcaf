"""The program that each node of a Slurm job runs: its part of a Ray cluster and, on the first node, the driver.

The nodes find each other through files in a folder that is new each time the job starts.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil

from pawl.components.core.files import write_atomically
from pawl.components.errors import InputError, PawlError
from pawl.infra.process.entry_points import EntryPoint
from pawl.infra.process.environment import prepare_environment
from pawl.infra.schedulers.slurm import RECIPE_FILE, STOPPED

_JOIN_SECONDS = 900  # A container may have to be fetched first.
_POLL_SECONDS = 0.5


def serve(job_file: Path) -> int:
    """Run this node's part of the job. Return the driver's exit status on the first node, and 0 on the others."""
    prepare_environment()
    from pawl.infra.cluster.ray_cluster import ray_node

    job, attempt = json.loads(job_file.read_text()), Path(os.environ["PAWL_ATTEMPT"])
    rank, nodes = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    os.chdir(job["project"])
    os.environ.update(job.get("variables", {}))
    address = _node_address(job["interface"], nodes)
    cpus = int(os.environ.get("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1)
    if rank:
        _wait_for(lambda: (attempt / "head").exists(), "the head")
        with ray_node(address, (attempt / "head").read_text(), 0, cpus, int(job["gpus"])) as dead:
            (attempt / f"up-{rank}").touch()
            while not (attempt / "done").exists() and not dead():
                time.sleep(_POLL_SECONDS)
        return 0
    with socket.create_server((address, 0)) as probe:  # Jobs may share a machine, so take any free port.
        port = probe.getsockname()[1]
    try:
        with ray_node(address, None, port, cpus, int(job["gpus"])):
            write_atomically(attempt / "head", f"{address}:{port}".encode())
            _wait_for(lambda: len(list(attempt.glob("up-*"))) == nodes - 1, "the other nodes")
            return _drive(job_file.with_name(RECIPE_FILE), job["run_dir"], f"{address}:{port}", attempt / "stop")
    finally:
        (attempt / "done").touch()


def _drive(recipe: Path, run_dir: str, head: str, stop: Path) -> int:
    command = EntryPoint.CLI.command("train", recipe, "--run-dir", run_dir)
    with subprocess.Popen(command, env=os.environ | {"RAY_ADDRESS": head}) as driver:
        signal.signal(signal.SIGTERM, lambda *_: None)  # Slurm signals the driver itself.
        while driver.poll() is None and not stop.exists():
            time.sleep(_POLL_SECONDS)
        driver.terminate()
    if driver.returncode < 0:
        return STOPPED if driver.returncode == -signal.SIGTERM else 1
    return driver.returncode


def _node_address(interface: str | None, nodes: int) -> str:
    if interface:
        found = [x.address for x in psutil.net_if_addrs().get(interface, ()) if x.family == socket.AF_INET]
        if not found:
            raise InputError(f"{socket.gethostname()} has no IPv4 address on {interface}", key="--interface")
        return found[0]
    address = "127.0.0.1" if nodes == 1 else socket.gethostbyname(socket.gethostname())
    if nodes > 1 and address.startswith("127."):
        raise InputError(f"{socket.gethostname()} resolves to loopback", hint="Name the network with --interface.")
    return address


def _wait_for(is_ready: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + _JOIN_SECONDS
    while not is_ready():
        if time.monotonic() > deadline:
            raise PawlError(f"Waited {_JOIN_SECONDS} s for {what}. The run directory must be on shared storage.")
        time.sleep(_POLL_SECONDS)


if __name__ == "__main__":
    try:
        sys.exit(serve(Path(sys.argv[1])))
    except (PawlError, OSError) as error:
        sys.exit(f"pawl: {error}")
