"""The two ends of the way that a bucket of weights takes from the trainer's first rank to the engines."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.multiprocessing.reductions import reduce_tensor

from pawl.infra.workers import meeting
from pawl.infra.workers.compute import open_store
from pawl.infra.workers.setup import WorkerSetup

_ALIGNMENT = 256

Loan = Callable[[], dict[str, Tensor]]  # Opens the sender's memory, on the sender's device.


@dataclass(frozen=True)
class Manifest:
    """Where each tensor lies in one run of bytes."""

    places: dict[str, tuple[int, torch.dtype, torch.Size]]
    size: int
    file: Path | None = None

    @classmethod
    def of(cls, bucket: Mapping[str, Tensor], file: Path | None) -> "Manifest":
        places, size = {}, 0
        for name, tensor in bucket.items():
            places[name] = size, tensor.dtype, tensor.shape
            size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        return cls(places, size, file)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            name: flat[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, (start, dtype, shape) in self.places.items()
        }


class WeightLink:
    """The sender keeps a bucket until it is offered the next, which must wait until every engine has loaded it."""

    def __init__(self, setup: WorkerSetup, device: torch.device) -> None:
        self._setup, self._device = setup, device
        self._group: Any = None
        self._sending: Any = None
        self._bucket: Mapping[str, Tensor] = {}
        self._flat: Tensor | None = None

    def join(self, name: str, place: str | None, rank: int, size: int) -> None:
        """A group apart from the trainer's own, of the sender as rank 0 and the engines on other devices."""
        if place:
            meeting.remember(place)
        self._group = self._sending = None
        store = open_store(self._setup, name, rank, size)
        if self._setup.on_gpu:
            self._group = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout)

    def offer(self, bucket: Mapping[str, Tensor] | None) -> Manifest | None:
        """None follows the last bucket."""
        if self._sending is not None:
            self._sending.wait()
        self._bucket, self._flat, self._sending = bucket or {}, None, None
        file = None
        if self._setup.recipe.rollout.engine.weight_transport == "files":
            for earlier in self._setup.directory.glob(".weights-*"):
                earlier.unlink()
            file = self._setup.directory / f".weights-{uuid4().hex}"  # A network file system may cache an old name.
        if bucket is None:
            return None
        manifest = Manifest.of(bucket, file)
        if file:
            save_file({name: tensor.contiguous() for name, tensor in bucket.items()}, file)
        elif self._group is not None:
            self._sending = self._group.broadcast(self._packed(), 0)
        return manifest

    def lend(self) -> Loan | None:
        """For the engine on the sender's own device."""
        if not self._bucket:
            return None
        if self._device.type == "cuda":
            handle = reduce_tensor(self._packed())
            torch.cuda.synchronize()
            return partial(_from_cuda_handle, Manifest.of(self._bucket, None), *handle)
        # Ray puts arrays in shared memory without pickling them. NumPy has no bfloat16.
        arrays = {n: (x.reshape(-1).view(torch.uint8).numpy(), x.dtype, x.shape) for n, x in self._bucket.items()}
        return partial(_from_arrays, arrays)

    def receive(self, manifest: Manifest, loan: Loan | None) -> dict[str, Tensor]:
        if loan is not None:
            return loan()
        if manifest.file:
            return load_file(manifest.file, str(self._device))
        flat = torch.empty(manifest.size, dtype=torch.uint8, device=self._device)
        self._group.broadcast(flat, 0).wait()
        return manifest.views(flat)

    def _packed(self) -> Tensor:
        if self._flat is None:
            manifest = Manifest.of(self._bucket, None)
            self._flat = torch.empty(manifest.size, dtype=torch.uint8, device=self._device)
            for name, view in manifest.views(self._flat).items():
                view.copy_(self._bucket[name])
        return self._flat


def _from_cuda_handle(
    manifest: Manifest, rebuild: Callable[..., Tensor], arguments: tuple[Any, ...]
) -> dict[str, Tensor]:
    return manifest.views(rebuild(*arguments))


def _from_arrays(arrays: Mapping[str, tuple[Any, torch.dtype, torch.Size]]) -> dict[str, Tensor]:
    return {name: torch.from_dlpack(data).view(dtype).view(shape) for name, (data, dtype, shape) in arrays.items()}
