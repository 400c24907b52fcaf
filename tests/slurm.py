"""A real Slurm with this machine as its one node, in a network namespace that has only loopback."""

import contextlib
import os
import shutil
import socket
import subprocess

from tests.runs import eventually
from tests.servers import background

# Slurm resolves no name on a machine whose only address is 127.0.0.1.
_NETWORK = "ip link set lo up && ip address add 10.99.0.1/32 dev lo && echo ready && exec sleep infinity"


@contextlib.contextmanager
def slurm(folder):
    """Yields a function that runs a command beside it."""
    assert shutil.which("slurmctld") and os.geteuid() == 0, "this needs root, and Debian's slurmctld and slurmd"
    host = socket.gethostname().partition(".")[0]
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{host}(127.0.0.1)",
        "AuthType": "auth/none",
        "CredType": "cred/none",
        "AuthInfo": "cred_expire=5",  # A requeued job waits this long.
        "SlurmUser": "root",
        "MailProg": "/bin/true",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/linear",
        "SchedulerParameters": "sched_interval=2",
        "MpiDefault": "none",
        "KillWait": 30,
        "SlurmdParameters": "config_overrides",
        **{key: folder / key for key in ("StateSaveLocation", "SlurmdSpoolDir", "SlurmctldPidFile", "SlurmdPidFile")},
        "NodeName": f"{host} NodeAddr=127.0.0.1 CPUs=2",
        "PartitionName": f"main Nodes={host} Default=YES State=UP",
    }
    (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
    for name in ("StateSaveLocation", "SlurmdSpoolDir"):
        (folder / name).mkdir()
    with contextlib.ExitStack() as stack:
        holder = stack.enter_context(background(["unshare", "--net", "sh", "-c", _NETWORK], folder / "network.log"))
        eventually(lambda: "ready" in (folder / "network.log").read_text(), 20)
        inside = ["nsenter", f"--net=/proc/{holder.pid}/ns/net", "env", f"SLURM_CONF={folder}/slurm.conf"]

        def run(*command, **options):
            return subprocess.run([*inside, *map(str, command)], capture_output=True, text=True, **options)

        for daemon in ("slurmctld", "slurmd"):
            stack.enter_context(background([*inside, daemon, "-D"], folder / f"{daemon}.log"))
        eventually(lambda: run("sinfo", "--noheader", "--format=%t").stdout.strip() == "idle", 60)
        try:
            yield run
        finally:
            run("scancel", "--me")
            eventually(lambda: not run("squeue", "--noheader").stdout)
