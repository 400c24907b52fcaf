"""The services that a process keeps between its runs."""

import contextlib
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest

from pawl.infra.driver.fork_server import ForkServer
from pawl.infra.driver.services import Services
from tests.runs import assert_same_run, descendants, eventually, is_alive, read_lines

# Like a notebook's kernel, it has torch and a thread before the first run, and executes what it is sent.
KERNEL = """
import json, os, sys, threading, torch
from pawl import pipelines
threading.Thread(target=threading.Event().wait, daemon=True).start()
recipe = json.loads(sys.argv[1])

def train(name, *overrides, listener=lambda event: None):
    pipelines.train(recipe, "train.steps=1", *overrides, run_dir=name, listener=listener)

for line in sys.stdin:
    exec(json.loads(line))
    sys.stdout.flush()
    os.write(int(sys.argv[2]), b".")
"""
SERVICES = ("services.prefect_app", "raylet/raylet", "gcs/gcs_server", "driver.fork_server")
CLIENT = "import sys, ray; ray._raylet.GcsClient(address=sys.argv[1]).get_all_node_info(timeout=60)"


class Kernel:
    def __init__(self, process, answers, folder):
        self.process, self.answers, self.folder = process, answers, folder

    def run(self, code):
        os.write(self.process.stdin.fileno(), f"{json.dumps(code)}\n".encode())
        assert self.answers.read(1) == b".", self.output()

    def output(self):
        return (self.folder / "output").read_text()

    def services(self):
        """The oldest process of each kind, by the sign in its command."""
        found = {sign: descendants(self.process, sign) for sign in SERVICES}
        return {sign: min(some, key=psutil.Process.create_time) for sign, some in found.items() if some}


@contextlib.contextmanager
def kernel(toy, folder, **variables):
    reading, writing = os.pipe()
    command = [sys.executable, "-c", KERNEL, json.dumps(toy), str(writing)]
    with (
        (folder / "output").open("w") as output,
        os.fdopen(reading, "rb", buffering=0) as answers,
        psutil.Popen(
            command,
            cwd=folder,
            env=os.environ | variables,
            pass_fds=[writing],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
        ) as process,
    ):
        os.close(writing)
        try:
            yield Kernel(process, answers, folder)
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def write_reward(folder, body):
    folder.mkdir(exist_ok=True)
    (folder / "own.py").write_text(f"import os\ndef score(completion, row):\n    {body}\n")


def call_ray(raylet, **variables):
    (address,) = {x.removeprefix("--gcs-address=") for x in raylet.cmdline() if re.fullmatch(r"--gcs-address=\S+", x)}
    command = [sys.executable, "-c", CLIENT, address]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def validation_reward(run_dir):
    return read_lines(run_dir / "metrics.jsonl")[0]["validation/reward"]


@pytest.mark.workflow
def test_a_second_run_uses_the_same_services_quietly_and_they_end_with_a_killed_kernel(toy, tmp_path, prefect_server):
    write_reward(tmp_path, "return len(set(completion)) / 4")
    write_reward(tmp_path / "elsewhere", r"print(end='mine\n'); return len(set(completion)) / 4")
    with kernel(toy, tmp_path) as notebook:
        notebook.run("t = threading.Thread(target=train, args=['a', 'environment.function=own.py:score']); t.start()")
        notebook.run("t.join(); import ray; assert not ray.is_initialized()")
        first = notebook.services()
        assert first.keys() >= {"raylet/raylet", "gcs/gcs_server"}
        assert notebook.output() == ""
        assert call_ray(first["raylet/raylet"]).returncode == 0
        assert "AuthenticationError" in call_ray(first["raylet/raylet"], RAY_AUTH_MODE="disabled").stderr

        notebook.run("os.chdir('elsewhere'); train('b', 'environment.function=own:score')")
        assert notebook.services() == first
        assert_same_run(tmp_path / "elsewhere/b", tmp_path / "a")
        printed = notebook.output().splitlines()
        assert [line for line in printed if not re.fullmatch(r"(\([\w ]*pid=\d+\) )?mine", line)] == []
        assert len(printed) >= 32 + 2 * 6  # Every sample of the step and of both validations.

        eventually(lambda: not descendants(notebook.process, "ray::"))
        processes = descendants(notebook.process)
        notebook.process.kill()
    eventually(lambda: not any(map(is_alive, processes)))


@pytest.mark.slow
def test_services_are_replaced_when_they_die_or_their_surroundings_change(toy, tmp_path):
    own = "'environment.function=own.py:score'"
    with kernel(toy, tmp_path, PAWL_HOME=str(tmp_path / "home"), PRIZE="2") as notebook:
        notebook.run(
            "def stop(event):\n    if getattr(event, 'step', None) == 0: os.kill(os.getpid(), 2)\n"
            "try: train('a', 'train.steps=500', listener=stop)\n"
            "except Exception as error: print(type(error).__name__)"
        )
        first = notebook.services()
        assert notebook.output() == "RunStoppedError\n"

        first["raylet/raylet"].kill()
        eventually(lambda: not is_alive(first["raylet/raylet"]))
        notebook.run("train('b')")
        second = notebook.services()
        assert [sign for sign in first if first[sign] != second[sign]] == ["raylet/raylet", "gcs/gcs_server"]

        write_reward(tmp_path, "return float(os.environ['PRIZE']) + len(set(completion)) / 100")
        (tmp_path / "home").rename(tmp_path / "former")  # Unlike a deletion, this is one step.
        notebook.run(f"os.environ.update(PRIZE='5', PAWL_HOME={str(tmp_path / 'other')!r}); train('c', {own})")
        assert 5 <= validation_reward(tmp_path / "c") < 6
        third = notebook.services()
        assert not any(third[sign] == second[sign] for sign in second)

        notebook.run(
            "import ray; from pawl.infra.cluster.ray_cluster import ray_cluster\n"
            "with ray_cluster():\n    train('d')\n    assert ray.is_initialized()"
        )
        assert notebook.services() == third
        assert notebook.output() == "RunStoppedError\n"

        processes = descendants(notebook.process)
        notebook.process.stdin.close()
        assert notebook.process.wait(120) == 0
        assert notebook.output() == "RunStoppedError\n"
    eventually(lambda: not any(map(is_alive, processes)))


def test_a_fork_server_is_not_used_once_a_module_that_it_holds_has_been_edited(tmp_path):
    (module := Path(tmp_path, "mine.py")).touch()
    server = ForkServer("", psutil.Process(), {module: module.stat().st_mtime_ns})
    assert server.is_usable()
    os.utime(module, ns=(0, 0))
    assert not server.is_usable()


def test_only_a_local_run_ends_the_workers_of_another_environment(monkeypatch):
    services, ended = Services(), []
    monkeypatch.setattr("pawl.infra.driver.services.runs_here", lambda: "RAY_ADDRESS" not in os.environ)
    monkeypatch.setattr(services, "_keep_prefect", lambda: None)
    monkeypatch.setattr(services, "_end_workers", lambda: ended.append(True))

    def run(**variables):
        with patch.dict(os.environ, variables), services.in_use(starts_fork_server=False):
            return len(ended)

    assert [run(), run(RAY_ADDRESS="unused"), run(), run(PRIZE="5")] == [0, 0, 0, 1]
