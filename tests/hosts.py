"""Two hosts on this machine, joined by one link and with no route out.

Each has its own network, processes, name, /tmp, /dev/shm and home. The namespaces have no names and last as long as
a pipe from this process, so nothing outlives it.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import pawl.cli
from tests.runs import eventually

_UNSHARE = ["unshare", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
_LINK = "pawl0"
# Pawl and Python are installed on every node. Here they may lie under /tmp.
_INSTALLED = {Path(sys.prefix), Path(sys.base_prefix), Path(pawl.cli.__file__).resolve().parents[1]}


def can_make_hosts():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    probe = ["ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    return subprocess.run([*_UNSHARE, "--net", *probe], capture_output=True).returncode == 0


class Host:
    def __init__(self, name, address, root, mounts, variables):
        """`root` is a folder under /tmp for the host's disks. `mounts` maps paths in the host to folders outside."""
        self._name, self._address, self._root = name, address, root
        self._mounts = {x: x for x in sorted(_INSTALLED) if x.is_relative_to("/tmp")} | mounts
        home = {"HOME": "/tmp/home", "PAWL_HOME": "/tmp/home/pawl", "HF_HOME": "/tmp/home/hub", "TMPDIR": "/tmp"}
        self._variables = os.environ | home | {"HF_HUB_OFFLINE": "1"} | variables
        # Apart from the rest, since a link ends with either of its namespaces and would take the peer's address along.
        self._network = _hold(["unshare", "--net"], [["ip", "link", "set", "lo", "up"]])
        self._processes = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._network.communicate()

    def connect(self, other):
        ends = [["name", _LINK, "netns", str(host._network.pid)] for host in (self, other)]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)

    def boot(self):
        """Start the host with an empty disk."""
        self._disk = disk = Path(tempfile.mkdtemp(prefix=f"{self._name}-", dir=self._root))
        (disk / "home").mkdir()
        (disk / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # There is no DNS.
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n{self._address} {self._name}\n")
        commands = [
            ["hostname", self._name],
            ["ip", "address", "replace", f"{self._address}/24", "dev", _LINK],
            ["ip", "link", "set", _LINK, "up"],
            *(["mount", "--bind", disk / file, f"/etc/{file}"] for file in ("nsswitch.conf", "hosts")),
        ]
        for place, folder in self._mounts.items():
            inside = disk / Path(place).relative_to("/tmp")
            commands += [["mkdir", "-p", inside], ["mount", "--bind", folder, inside]]
        commands += [["mount", "--rbind", disk, "/tmp"], ["mount", "-t", "tmpfs", "shm", "/dev/shm"]]
        self._processes = [_hold(["nsenter", "--target", str(self._network.pid), "--net", *_UNSHARE], commands)]
        (self._first,) = psutil.Process(self._processes[0].pid).children()

    def cut_off(self):
        """Make the host drop all packets silently, so that its peers get no connection reset."""
        self.run("ip", "address", "flush", "dev", _LINK)

    def kill(self):
        """The kernel sends SIGKILL to every process of a host when its first one ends."""
        while self._processes:
            self._processes[0].kill()
            self._processes.pop().communicate()

    def attempts_to_leave(self):
        """Return how often a process has asked for an address that is not on the link."""
        names, values = (line.split() for line in self.run("cat", "/proc/net/snmp").decode().splitlines()[:2])
        return int(values[names.index("OutNoRoutes")])

    def run(self, *command):
        return subprocess.run(self._inside(command), env=self._variables, capture_output=True, check=True).stdout

    def start(self, *command, folder="/tmp", **variables):
        log = self._disk / f"{len(self._processes)}.log"
        with log.open("w") as output:
            options = {
                "stdin": subprocess.DEVNULL,
                "stdout": output,
                "stderr": output,
                "env": self._variables | variables,
            }
            self._processes.append(subprocess.Popen(self._inside(command, folder), **options))
        return Job(self._processes[-1], log)

    def _inside(self, command, folder="/tmp"):
        enter = ["nsenter", "--target", self._first.pid, "--net", "--mount", "--uts", "--pid"]
        return list(map(str, [*enter, "env", f"--chdir={folder}", *command]))


def _hold(namespaces, commands):
    """Start a shell that runs the commands in the namespaces, keeps them open, and reaps orphaned processes."""
    script = " && ".join(shlex.join(map(str, command)) for command in [*commands, ["echo", "up"], ["cat"]]) + "; exit"
    holder = subprocess.Popen([*namespaces, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert holder.stdout.readline() == b"up\n"
    return holder


class Job:
    def __init__(self, process, log):
        self._process, self._log = process, log

    @property
    def output(self):
        return self._log.read_text()

    def until(self, condition, seconds=400):
        eventually(lambda: self._process.poll() is not None or condition(), seconds)
        assert condition(), self.output

    def until_it_says(self, text):
        self.until(lambda: text in self.output)

    def send_signal(self, number):
        psutil.Process(self._process.pid).children()[0].send_signal(number)  # Not to nsenter.

    def status(self):
        return self._process.wait(400)
