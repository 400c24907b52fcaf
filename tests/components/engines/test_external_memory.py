"""How vLLM and SGLang sleep, take buckets and are measured, with a scripted child in their place."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from queue import Queue
from types import SimpleNamespace

import pytest
import torch

from pawl.components.engines.base import Request
from pawl.components.engines.external.child import buckets
from pawl.components.engines.external.engine import ExternalEngine
from pawl.components.engines.external.process import EngineProcess
from pawl.components.engines.external.weights import CheckpointFormat, Staging
from pawl.components.errors import PawlError, WorkerLostError
from pawl.components.models.language_model import LanguageModel
from pawl.infra.process import memory
from tests.tiny import save_tiny_model

CPU = torch.device("cpu")
CHILD = """
import subprocess, sys
from pawl_engine.serving import serve

RANK = "import sys; bytes(1) * 200_000_000; print(flush=True); sys.stdin.read()"

class Driver:
    def __init__(self, arguments):
        self.calls = []

    def __getattr__(self, name):
        return lambda *arguments: self.calls.append(name)

    def step(self, joining):
        self.calls.append("step")
        return [(ticket, [1], [0.0], True) for ticket in joining], {}

    def take_calls(self):
        calls, self.calls = self.calls, []
        return calls

    def take_gpu_peak(self):
        return 7000

    def start_rank(self):
        self.rank = subprocess.Popen([sys.executable, "-c", RANK], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.rank.stdout.readline()

serve(Driver)
"""


@pytest.fixture
def process(tmp_path, monkeypatch):
    (tmp_path / "child.py").write_text(CHILD)
    (program := tmp_path / "engine").write_text(f'#!/bin/sh\nexec {sys.executable} {tmp_path}/child.py "$4"\n')
    program.chmod(0o755)
    monkeypatch.setattr(memory, "_children", {})
    with closing(EngineProcess("engine", program, "unused", dict(os.environ), 30)) as process:
        process.start({})
        yield process
    process.log.unlink(missing_ok=True)


@pytest.fixture
def weights(tmp_path):
    return LanguageModel.load(save_tiny_model(tmp_path / "model", "llama"), torch.float32, CPU).weights()


@pytest.fixture
def engine(process, weights, tmp_path):
    layout = CheckpointFormat(LanguageModel.blank(tmp_path / "model"), torch.float32, CPU, None)
    with closing(ExternalEngine(process, layout, Staging(CPU), str, 1 << 30, has_weights=True)) as engine:
        yield engine


def test_after_a_sleep_the_weights_are_loaded_before_the_cache_wakes(engine, process, weights):
    engine.sleep()
    engine.wake()
    engine.submit({0: Request((1, 2), 0, 1)})
    with pytest.raises(PawlError, match="before it had a whole set of weights"):
        engine.step()
    engine.load_weights(weights)
    engine.commit_weights(3)
    assert engine.step()[0].weight_versions.tolist() == [3]
    engine.generate([Request((1, 2), 0, 1)])
    update = ["abort", "begin_update", "load", "end_update"]
    assert process.call("take_calls") == ["sleep", "wake_weights", *update, "wake_cache", "step", "step"]


def test_an_update_that_was_given_up_ends_before_a_sleep_and_counts_for_nothing(engine, process, weights):
    first = dict([weights.popitem()])
    engine.load_weights(first)
    engine.sleep()
    assert process.call("take_calls")[-2:] == ["end_update", "sleep"]
    engine.wake()
    engine.load_weights(weights)
    with pytest.raises(PawlError, match="lacks 1 tensors"):
        engine.commit_weights(1)


def test_a_workers_peak_has_the_processes_of_its_engine(process):
    memory.include_child(process.pid, process.take_gpu_peak)
    memory.take_peak()
    process.call("start_rank")
    assert memory.take_peak() - memory.take_peak() > 150_000_000


def test_on_a_gpu_the_engine_tells_its_peak_and_its_death_is_left_for_the_work_to_meet(process, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 500)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda: None)
    memory.include_child(process.pid, process.take_gpu_peak)
    assert memory.take_peak() == 7500
    os.kill(process.pid, signal.SIGKILL)
    assert memory.take_peak() == memory.take_peak() == 500
    with pytest.raises(WorkerLostError, match=r"engine died\. Its log is"):
        process.call("step", {})


def test_the_hosts_buffer_is_reused_by_later_updates():
    staging = Staging(CPU)
    first = Path(staging.write({"a": torch.ones(900)})["path"]).stat().st_ino
    staging.leave_device()
    second = staging.write({"b": torch.arange(3)})
    assert Path(second["path"]).stat().st_ino == first
    assert dict(buckets.read_bucket(second))["b"].tolist() == [0, 1, 2]
    staging.release()


def test_only_the_first_tensor_parallel_rank_opens_a_gpus_bucket(monkeypatch):
    """Host memory stands in for the GPU's, and a queue for the engine's broadcast."""
    staging, sent, opened, wire = Staging(CPU), {"a": torch.randn(3), "b": torch.randn(9, 70).bfloat16()}, [], Queue()
    staging.write({"larger": torch.ones(9000)})
    bucket = staging.write(sent)
    values = torch.frombuffer(bytearray(Path(bucket.pop("path")).read_bytes()), dtype=torch.uint8)
    monkeypatch.setattr(buckets, "_open_on_device", lambda x: opened.append(x) or values[: x["size"]])

    def read(rank):
        def broadcast(tensor, source):
            wire.put(tensor) if rank == source else tensor.copy_(wire.get(timeout=30))

        group = SimpleNamespace(world_size=2, rank_in_group=rank, device=CPU, broadcast=broadcast)
        return dict(buckets.read_bucket(bucket, group))

    with ThreadPoolExecutor(2) as ranks:
        torch.testing.assert_close(list(ranks.map(read, range(2))), [sent, sent], rtol=0, atol=0)
    assert len(opened) == 1
    staging.release()
