"""Over 300 steps nothing keeps growing, and no page of Prefect's UI has more than a chapter to draw."""

import logging
import os
import statistics
from collections import defaultdict

import httpx
import psutil
import pytest
import ray

from pawl import pipelines
from pawl.components.core.files import files_in
from pawl.flows.training_run import STEPS_PER_SUBFLOW
from tests.runs import descendants, flow_runs

pytestmark = [pytest.mark.soak, pytest.mark.usefixtures("prefect_server", "cluster")]
STEPS = 300
# What the last hundred steps may add to the hundred before. One step's leak of a file or object would pass each.
ALLOWANCE = {"MB": 4, "files": 4, "threads": 4, "objects": 4, "disk kB": 40}


def object_store():
    from ray._private.internal_api import get_memory_info_reply, get_state_from_address

    stats = get_memory_info_reply(get_state_from_address(ray.get_runtime_context().gcs_address)).store_stats
    return stats.num_local_objects


def test_memory_files_objects_and_disk_level_off(toy, tmp_path, prefect_server, monkeypatch):
    monkeypatch.setattr(logging.getLogger("prefect"), "propagate", False)  # pytest would keep every record.
    readings, driver, run_dir = defaultdict(list), psutil.Process(), tmp_path / "soak"

    def read(event):
        if getattr(event, "step", 0) % 10 != 5:  # Always at the same place between two checkpoints.
            return
        workers = {name: descendants(driver, f"ray::Pawl{name}")[0] for name in ("Trainer", "Engine", "Grader")}
        for name, process in {"driver": driver, **workers}.items():
            memory = process.memory_info()
            readings[name, "MB"].append((memory.rss - memory.shared) / 1e6)
            readings[name, "files"].append(process.num_fds())
            readings[name, "threads"].append(process.num_threads())
        readings["Ray", "objects"].append(object_store())
        stored = (path for folder in ("journal", "checkpoints") for path in files_in(run_dir / folder))
        readings["run", "disk kB"].append(sum(map(os.path.getsize, stored)) / 1e3)

    settings = (f"train.steps={STEPS}", "algorithm.kl_coef=0.1", "health.flat_reward_steps=null")
    pipelines.train(toy, *settings, run_dir=run_dir, listener=read)
    thirds = {what: [statistics.median(values[n : n + 10]) for n in (0, 10, 20)] for what, values in readings.items()}
    print(*(f"{what}: {values}" for what, values in thirds.items()), sep="\n")
    assert {what: values for what, values in thirds.items() if values[2] - values[1] > ALLOWANCE[what[1]]} == {}

    for name, most in (("soak", 10), (f"steps-to-{STEPS}", STEPS_PER_SUBFLOW)):
        address = f"{prefect_server.url}/api/flow_runs/{flow_runs(prefect_server, name)[-1].id}/graph-v2"
        graph = httpx.get(address, auth=tuple(prefect_server.credential.split(":")))
        assert 3 <= len(graph.json()["nodes"]) <= most
