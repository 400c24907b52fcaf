"""With nothing configured, a run stays on loopback and leaves nothing running."""

import contextlib
import ipaddress
import os
import re
import shutil
import sqlite3
import subprocess
import time
from types import SimpleNamespace

import psutil
import pytest

from pawl.infra.process.environment import NO_TELEMETRY
from tests.runs import PAWL, eventually, write_recipe

STRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", "trace=bind,connect,sendto,sendmsg,sendmmsg"]


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def can_trace():
    return shutil.which("strace") and subprocess.run([*STRACE, "true"], capture_output=True).returncode == 0


@pytest.fixture(scope="module")
def watched(toy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("default")
    # Pawl must switch telemetry off by itself, and not inherit that from the tests or from a CI variable.
    hidden = {*NO_TELEMETRY, "CI", "PYTEST_CURRENT_TEST"}
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["PAWL_HOME"] = str(folder / "home")
    tracer = [*STRACE, "-o", folder / "trace"] if can_trace() else []
    command = [*tracer, *PAWL, "train", write_recipe(folder, toy), "train.steps=2", "train.backend.workers=2"]
    processes, commands, sockets = set(), set(), set()
    with (folder / "output").open("w") as output:
        driver = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        while driver.poll() is None:
            with contextlib.suppress(psutil.Error):
                processes.update(driver.children(recursive=True))
            for process in processes:
                with contextlib.suppress(psutil.Error):
                    commands.add(" ".join(process.cmdline()))
                    sockets.update(process.net_connections())
            time.sleep(0.5)
    output = (folder / "output").read_text()
    assert driver.returncode == 0, output
    return SimpleNamespace(folder=folder, processes=processes, commands=commands, sockets=sockets, output=output)


def test_every_socket_is_on_loopback(watched):
    assert sum(socket.status == psutil.CONN_LISTEN for socket in watched.sockets) >= 5
    addresses = {end.ip for socket in watched.sockets for end in (socket.laddr, socket.raddr) if end}
    assert [address for address in addresses if not is_loopback(address)] == []


def test_no_system_call_names_another_address(watched):
    if not (watched.folder / "trace").exists():
        pytest.skip("needs strace")
    trace = (watched.folder / "trace").read_text()
    addresses = set(re.findall(r'inet_(?:addr\(|pton\(AF_INET6, )"([^"]+)"', trace))
    assert "127.0.0.1" in addresses
    assert [address for address in addresses if not is_loopback(address)] == []
    assert "htons(53)" not in trace  # A resolver may be on loopback too.


def test_nothing_is_left_running_or_lying_about(watched):
    eventually(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in watched.processes), 30)
    expected = {"home", "output", "recipe.yaml", "runs", "trace"}
    assert {path.name for path in watched.folder.iterdir()} <= expected


def test_prefect_starts_no_temporary_server_beside_ours(watched):
    assert any("pawl.infra.services.prefect_app" in command for command in watched.commands)
    assert not any("prefect.server.api.server" in command for command in watched.commands)


def test_the_last_tasks_are_recorded_before_the_server_stops(watched):
    with contextlib.closing(sqlite3.connect(watched.folder / "home/prefect/prefect.db")) as database:
        states = dict(database.execute("select name, state_type from task_run"))
    assert "export" in states
    assert set(states.values()) == {"COMPLETED"}


def test_the_terminal_shows_progress_a_sample_and_where_things_are(watched):
    assert re.search(r"step 1/2  reward \d\.\d+ .* left", watched.output)
    for text in ("before (reward", "after  (reward", "runs/recipe/model", "Prefect UI:", "MLflow UI:"):
        assert text in watched.output
    before, after = map(float, re.findall(r"(?:before|after) +\(reward (\S+)\)", watched.output))
    assert ("prompt that gained most" in watched.output) == (after > before)
