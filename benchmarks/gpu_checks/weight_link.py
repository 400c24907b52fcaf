"""Sends weights between two processes on one device, compares every value, and times each route.

NCCL refuses two ranks on one GPU, so the link's broadcast is checked only on a CPU, over gloo.
"""

import multiprocessing
import pickle
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from benchmarks.gpu_checks.setting import Metrics, Setting
from pawl.components.config.engine import EngineSettings
from pawl.components.config.schema import ResourceSettings
from pawl.components.engines.external.child.buckets import read_bucket
from pawl.components.engines.external.weights import Staging
from pawl.infra.workers.weight_link import Manifest, SharedBucket, WeightLink

_BUCKET_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}
# The sizes of an update's buckets, as parts of the above. A buffer must grow, and then be reused for less.
_PARTS = (0.25, 1, 0.5, 1)
_UPDATES = 2  # The last is timed.
_ANSWER_SECONDS = 120


def check(setting: Setting, metrics: Metrics) -> None:
    """Measure each route's GB/s, from handing a bucket over until the other process has its own copy."""
    device = setting.device
    with tempfile.TemporaryDirectory(prefix="pawl-") as scratch, _receiver(device, Path(scratch)) as receiver:
        rates = {
            "link_same_device": _time_link(receiver, device, Path(scratch), "direct", lends=True),
            "link_files": _time_link(receiver, device, Path(scratch), "files", lends=False),
            "staging_host": _time_staging(receiver, device, Staging(device, on_host=True)),
        }
        if device.type == "cuda":
            rates["staging_device"] = _time_staging(receiver, device, Staging(device))
        else:
            rates["link_broadcast"] = _time_link(receiver, device, Path(scratch), "direct", lends=False)
        assert not list(Path(scratch).glob(".weights-*")), "A file of weights was left behind."
    metrics |= {"bucket_mb": _BUCKET_BYTES[device.type] >> 20, "gb_per_second": rates}


def _bucket(seed: int, device: torch.device) -> dict[str, Tensor]:
    """Make the same bucket in both processes, with tensors of several types and odd sizes, one of them transposed."""
    draw = partial(torch.randn, device=device, generator=torch.Generator(device).manual_seed(seed))
    rows = int(_BUCKET_BYTES[device.type] * _PARTS[seed % len(_PARTS)]) // 2048
    return {
        "bias": draw(3),
        "matrix": draw(rows, 1024).bfloat16(),
        "transposed": draw(5, 7).T,
        "rounded": draw(9).to(torch.float8_e4m3fn),
    }


def _link(device: torch.device, folder: Path, transport: Any) -> WeightLink:
    """Build a link from a partial worker setup, since a whole one needs a model's files."""
    rollout = SimpleNamespace(engine=EngineSettings(weight_transport=transport))
    recipe = SimpleNamespace(rollout=rollout, resources=ResourceSettings())
    setup: Any = SimpleNamespace(recipe=recipe, directory=folder, on_gpu=device.type == "cuda", single_node=True)
    return WeightLink(setup, device)


def _time_link(receiver: "_Remote", device: torch.device, folder: Path, transport: str, lends: bool) -> float:
    link, broadcasts = _link(device, folder, transport), transport == "direct" and not lends
    receiver.send("open_link", transport, broadcasts)
    if broadcasts:
        link.join("check", None, 0, 2)
    receiver.answer()

    def hand_over(bucket: dict[str, Tensor]) -> None:
        receiver.call("receive", link.offer(bucket), link.share_bucket() if lends else None)

    def end_update() -> None:
        link.offer(None)
        receiver.call("release_link")

    return _time_updates(receiver, device, hand_over, end_update)


def _time_staging(receiver: "_Remote", device: torch.device, staging: Staging) -> float:
    try:
        return _time_updates(receiver, device, lambda x: receiver.call("read", staging.write(x)), staging.leave_device)
    finally:
        staging.release()


def _time_updates(
    receiver: "_Remote",
    device: torch.device,
    hand_over: Callable[[dict[str, Tensor]], None],
    end_update: Callable[[], None],
) -> float:
    for update in range(_UPDATES):
        seeds, seconds, size = range(update * len(_PARTS), (update + 1) * len(_PARTS)), 0.0, 0
        for seed in seeds:
            bucket = _bucket(seed, device)
            _synchronize(device)
            began = time.perf_counter()
            hand_over(bucket)
            seconds += time.perf_counter() - began
            size += sum(tensor.nbytes for tensor in bucket.values())
        end_update()
        receiver.call("compare", seeds)  # Only now, so that a bucket that a later one overwrote shows.
    return round(size / seconds / 1e9, 3)


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


class _Receiver:
    """The receiving process, which handles a bucket as an engine's worker and rank do."""

    def __init__(self, device: torch.device, folder: Path) -> None:
        self._device, self._folder = device, folder
        self._arrived: list[dict[str, Tensor]] = []

    def open_link(self, transport: str, joins: bool) -> None:
        self._link = _link(self._device, self._folder, transport)
        if joins:
            self._link.join("check", None, 1, 2)

    def release_link(self) -> None:
        self._link.release()

    def receive(self, manifest: Manifest, loan: SharedBucket | None) -> None:
        self._arrived.append({name: tensor.clone() for name, tensor in self._link.receive(manifest, loan).items()})
        _synchronize(self._device)

    def read(self, description: dict[str, Any]) -> None:
        self._arrived.append({name: tensor.to(self._device) for name, tensor in read_bucket(description)})
        _synchronize(self._device)

    def compare(self, seeds: range) -> None:
        arrived, self._arrived = self._arrived, []
        for seed, bucket in zip(seeds, arrived, strict=True):
            sent = _bucket(seed, self._device)
            assert bucket.keys() == sent.keys(), f"Bucket {seed} has the tensors {sorted(bucket)}."
            for name, tensor in bucket.items():
                is_same = tensor.dtype == sent[name].dtype and torch.equal(tensor.float(), sent[name].float())
                assert is_same, f"The tensor {name} of bucket {seed} arrived with other values than were sent."


def _serve(connection: Connection, device: torch.device, folder: Path) -> None:
    torch.set_num_threads(1)
    if device.type == "cuda":
        torch.cuda.set_device(device.index or 0)
    receiver = _Receiver(device, folder)
    while message := connection.recv():
        try:
            getattr(receiver, message[0])(*message[1:])
            connection.send(None)
        except Exception:
            connection.send(traceback.format_exc())


class _Remote:
    """Calls the methods of the `_Receiver`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def send(self, method: str, *arguments: Any) -> None:
        self._connection.send_bytes(pickle.dumps((method, *arguments), protocol=5))  # Plain pickle, as Ray's is.

    def answer(self) -> None:
        assert self._connection.poll(_ANSWER_SECONDS), f"The other process gave no answer in {_ANSWER_SECONDS} s."
        failure = self._connection.recv()
        assert failure is None, f"In the other process:\n{failure}"

    def call(self, method: str, *arguments: Any) -> None:
        self.send(method, *arguments)
        self.answer()


@contextmanager
def _receiver(device: torch.device, folder: Path) -> Iterator[_Remote]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs, device, folder), daemon=True)
    process.start()
    theirs.close()
    try:
        yield _Remote(ours)
        ours.send(None)
        process.join(_ANSWER_SECONDS)
    finally:
        process.kill()
        process.join()
        ours.close()
