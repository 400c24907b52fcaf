"""Two hosts on this machine, joined by one link and with no route out.

Each has its own network, processes, name, /tmp, /dev/shm and home. The namespaces have no names and last as long as
a pipe from this process, so nothing outlives it.
"""

import contextlib
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import psutil

import pawl.cli
from tests.runs import eventually, is_alive

_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--fork", "--mount-proc", "--kill-child"]
_LINK = "pawl0"
# Pawl and Python are installed on every node. Here they may lie under /tmp.
_INSTALLED = {Path(sys.prefix), Path(sys.base_prefix), Path(pawl.cli.__file__).resolve().parents[1]}


def can_make_hosts():
    if not all(map(shutil.which, ("unshare", "nsenter", "ip"))):
        return False
    probe = ["ip", "link", "add", "name", "one", "type", "veth", "peer", "name", "two"]
    return subprocess.run([*_UNSHARE, *probe], capture_output=True).returncode == 0


class Host:
    def __init__(self, name, address, disk, mounts, variables):
        """`disk` is a new folder under /tmp, and becomes its /tmp. `mounts` are folders to show it, by their place."""
        self.name, self.address, self.disk, self._started = name, address, disk, []
        home = {"HOME": "/tmp/home", "PAWL_HOME": "/tmp/home/pawl", "HF_HOME": "/tmp/home/hub", "TMPDIR": "/tmp"}
        self._variables = os.environ | home | {"HF_HUB_OFFLINE": "1"} | variables
        (disk / "home").mkdir(parents=True)
        (disk / "nsswitch.conf").write_text("passwd: files\ngroup: files\nhosts: files\n")  # There is no DNS.
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n{address} {name}\n")
        commands = [["hostname", name], ["ip", "link", "set", "lo", "up"]]
        commands += [["mount", "--bind", disk / file, f"/etc/{file}"] for file in ("nsswitch.conf", "hosts")]
        for place, folder in ({x: x for x in sorted(_INSTALLED) if x.is_relative_to("/tmp")} | mounts).items():
            inside = disk / Path(place).relative_to("/tmp")
            commands += [["mkdir", "-p", inside], ["mount", "--bind", folder, inside]]
        commands += [["mount", "--rbind", disk, "/tmp"], ["mount", "-t", "tmpfs", "shm", "/dev/shm"], ["echo", "up"]]
        # The shell stays, as the first process of a host must, to collect orphans.
        script = " && ".join(shlex.join(map(str, command)) for command in commands) + " && cat; exit"
        self._holder = subprocess.Popen([*_UNSHARE, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holder.stdout.readline() == b"up\n"
        (self._first,) = psutil.Process(self._holder.pid).children()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def connect(self, other):
        ends = [["name", _LINK, "netns", str(host._first.pid)] for host in (self, other)]
        subprocess.run(["ip", "link", "add", *ends[0], "type", "veth", "peer", *ends[1]], check=True)
        for host in (self, other):
            host.run("ip", "address", "add", f"{host.address}/24", "dev", _LINK)
            host.run("ip", "link", "set", _LINK, "up")

    def cut_off(self):
        """It drops what it is sent and answers nothing, so its peers hear no reset."""
        self.run("ip", "address", "flush", "dev", _LINK)

    def disconnect(self):
        with contextlib.suppress(subprocess.CalledProcessError):  # The link ends with either of its hosts.
            self.run("ip", "link", "delete", _LINK)

    def kill(self):
        """The kernel sends SIGKILL to every process of a host when its first one ends."""
        with contextlib.suppress(psutil.NoSuchProcess):
            self._first.kill()
        for process in (*self._started, self._holder):
            process.communicate()
        eventually(lambda: not is_alive(self._first))
        self._started = []

    def run(self, *command):
        return subprocess.run(self._inside(command), env=self._variables, capture_output=True, check=True).stdout

    def start(self, *command, folder="/tmp", **variables):
        log = self.disk / f"{len(self._started)}.log"
        with log.open("w") as output:
            options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            self._started.append(
                subprocess.Popen(self._inside(command, folder), env=self._variables | variables, **options)
            )
        return Job(self._started[-1], log)

    def _inside(self, command, folder="/tmp"):
        enter = ["nsenter", "--target", self._first.pid, "--net", "--mount", "--uts", "--pid"]
        return list(map(str, [*enter, "env", f"--chdir={folder}", *command]))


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
