"""A run's own Ray, and the fork server from which its workers come."""

import json
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from pawl.infra.driver.fork_server import can_be_copied
from tests.runs import descendants, eventually, is_alive

DRIVER = """
import gc, json, os, sys
from pathlib import Path
import psutil
from pawl.components.core import locks
from pawl.infra.driver.fork_server import can_be_copied, fork_server
from pawl.infra.process.garbage import collecting_seldom

class Probe:
    def look(self):
        print("printed by a worker")
        ready = "transformers.modeling_utils" in sys.modules
        return {"ready": ready, "wrapped": "WRAPPED" in os.environ, "threshold": gc.get_threshold()}

def commands():
    return [" ".join(x.cmdline()) for x in psutil.Process().children(recursive=True) if x.status() != "zombie"]

folder, seen = Path(sys.argv[1]), {"can_be_copied": can_be_copied()}
lock = locks.lock(folder / "lock")
with collecting_seldom(), fork_server(is_copy=True) as forks:
    import ray
    from pawl.infra.cluster.ray_cluster import ray_cluster

    with ray_cluster(forks.name):
        def start(**options):
            actors.append(ray.remote(Probe).options(num_cpus=0, **options).remote())
            return ray.get(actors[-1].look.remote())

        actors, seen["at_first"] = [], commands()
        seen["forked"] = start()
        seen["with_a_worker"] = commands()
        lock.close()
        seen["lock_is_held"] = locks.is_locked(folder / "lock")
        seen["own_interpreter"] = start(runtime_env={"py_executable": str(folder / "python")})
        (server,) = (x for x in psutil.Process().children() if x.cmdline() == psutil.Process().cmdline())
        seen["below_server"] = [x.pid for x in server.children()]
        server.kill()
        seen["without_server"] = start()
        (folder / "seen").write_text(json.dumps(seen))
        input()
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """What a driver saw before it was killed."""
    import torch

    if sys.platform != "linux" or torch.cuda.device_count():
        pytest.skip("workers are forked only on Linux without a GPU")
    folder = tmp_path_factory.mktemp("private")
    (folder / "python").write_text(f'#!/bin/sh\nWRAPPED=yes exec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    with (
        (folder / "output").open("w") as output,
        psutil.Popen([sys.executable, "-c", DRIVER, folder], stdin=subprocess.PIPE, stdout=output) as process,
    ):
        eventually(lambda: process.poll() is not None or (folder / "seen").exists(), 300)
        assert process.poll() is None
        eventually(lambda: "printed by a worker" in (folder / "output").read_text())
        seen = json.loads((folder / "seen").read_text())
        processes = descendants(process) + [psutil.Process(pid) for pid in seen["below_server"]]
        process.kill()
    return SimpleNamespace(**seen, processes=processes)


def test_only_a_process_that_has_not_used_torch_is_copied(driver):
    assert driver.can_be_copied
    assert not can_be_copied()


def test_a_worker_starts_with_the_imports_of_a_model_and_without_the_drivers_state(driver):
    assert driver.forked == {"ready": True, "wrapped": False, "threshold": driver.without_server["threshold"]}
    assert not driver.lock_is_held


def test_ray_starts_no_idle_worker_and_no_agent(driver):
    titles = [
        [x.split()[0] for x in found if x.startswith("ray::")] for found in (driver.at_first, driver.with_a_worker)
    ]
    assert titles == [[], ["ray::Probe"]]
    assert not any("log_monitor" in command for command in driver.with_a_worker)


def test_a_worker_starts_afresh_with_its_own_interpreter_or_once_the_fork_server_is_dead(driver):
    assert driver.own_interpreter.items() >= {"ready": False, "wrapped": True}.items()
    assert driver.without_server.items() >= {"ready": False, "wrapped": False}.items()


def test_nothing_outlives_a_killed_driver(driver):
    eventually(lambda: not any(map(is_alive, driver.processes)), 30)
