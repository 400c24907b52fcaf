"""Helpers for tests that run Pawl for real."""

import contextlib
import json
import socket
import subprocess
import sys
import time

import psutil
import torch
import yaml
from safetensors.torch import load_file

PAWL = [sys.executable, "-m", "pawl.cli"]
# Two updates a step and a KL term, so that every stage has work to do. Checkpoints of steps 3, 6 and 7.
SETTINGS = ("train.steps=7", "train.batch_size=16", "algorithm.kl_coef=0.1", "checkpoint.every=3", "validation.every=2")


@contextlib.contextmanager
def shared_fork_server():
    """Yield the name of a fork server for `ray_cluster`, so that the workers of test runs need not import torch."""
    from pawl.infra.driver.fork_server import fork_server

    with fork_server() as server:
        yield server and server.name


def write_recipe(folder, recipe):
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return str(folder / "recipe.yaml")


def pawl(*arguments, **options):
    return subprocess.run([*PAWL, *map(str, arguments)], capture_output=True, text=True, timeout=900, **options)


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def untimed_metrics(run_dir):
    lines = read_lines(run_dir / "metrics.jsonl")
    return [
        {name: value for name, value in line.items() if not name.startswith(("timing/", "speculation/", "cache/"))}
        for line in lines
    ]


def final_weights(run_dir):
    return load_file(run_dir / "model/model.safetensors")


def eventually(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.1)
    return value


def assert_same_run(run_dir, expected):
    torch.testing.assert_close(final_weights(run_dir), final_weights(expected), atol=0, rtol=0)
    assert untimed_metrics(run_dir) == untimed_metrics(expected)
    for file in expected.glob("rollouts/*"):
        assert (run_dir / "rollouts" / file.name).read_text() == file.read_text()


def finished_stages(run_dir, stage):
    """Return when each journal entry of a stage was finished, by the entry's name."""
    found = {}
    with contextlib.suppress(FileNotFoundError):  # The journal of a live run may be pruned meanwhile.
        for done in run_dir.glob(f"journal/step-*/{stage}-*/done.json"):
            found[f"{done.parent.parent.name}/{done.parent.name}"] = done.stat().st_mtime_ns
    return found


def descendants(root, sign=""):
    """Return the live descendants of the process `root` whose command lines contain `sign`."""
    found = []
    with contextlib.suppress(psutil.Error):
        for process in root.children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if sign in " ".join(process.cmdline()) and is_alive(process):
                    found.append(process)
    return found


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def prefect_client(server):
    from prefect.client.orchestration import SyncPrefectClient

    return SyncPrefectClient(f"{server.url}/api", auth_string=server.credential)


def flow_runs(server, name):
    """Return the Prefect flow runs with this name, oldest first."""
    from prefect.client.schemas.filters import FlowRunFilter

    with prefect_client(server) as client:
        runs = client.read_flow_runs(flow_run_filter=FlowRunFilter(name={"any_": [name]}))
    return sorted(runs, key=lambda run: run.created)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def engine_python(folder, change):
    """Make an interpreter that patches the built-in engine with `change`, an assignment such as `step = ...`."""
    lines = [
        "import time",
        "from pawl.components.engines.native.builtin import BuiltinEngine as Engine",
        f"Engine.{change}",
    ]
    (folder / "sitecustomize.py").write_text("\n".join(lines))
    (folder / "python").write_text(f'#!/bin/sh\nPYTHONPATH={folder}:$PYTHONPATH exec {sys.executable} "$@"\n')
    (folder / "python").chmod(0o755)
    return folder / "python"
