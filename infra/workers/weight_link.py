"""Moves buckets of weights from trainer rank 0 to the engines: by broadcast, shared memory or files."""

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

from pawl.infra.workers import rendezvous
from pawl.infra.workers.compute import open_store
from pawl.infra.workers.setup import WorkerSetup

_ALIGNMENT = 256

SharedBucket = Callable[[], dict[str, Tensor]]  # Opens a bucket in the sender's memory, from the same device.


@dataclass(frozen=True)
class Manifest:
    """The offset, dtype and shape of each tensor of a bucket within one flat buffer of bytes."""

    layout: dict[str, tuple[int, torch.dtype, torch.Size]]
    size: int
    file: Path | None = None

    @classmethod
    def of(cls, bucket: Mapping[str, Tensor], file: Path | None) -> "Manifest":
        layout, size = {}, 0
        for name, tensor in bucket.items():
            layout[name] = size, tensor.dtype, tensor.shape
            size += math.ceil(tensor.nbytes / _ALIGNMENT) * _ALIGNMENT
        return cls(layout, size, file)

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        return {
            name: flat[start : start + shape.numel() * dtype.itemsize].view(dtype).view(shape)
            for name, (start, dtype, shape) in self.layout.items()
        }


class WeightLink:
    """One end of a weight transfer. At each end, all the buckets of an update pass through one buffer.

    The sender keeps a bucket until the next `offer`, which must not come before every engine has loaded the bucket.
    """

    def __init__(self, setup: WorkerSetup, device: torch.device) -> None:
        self._setup, self._device = setup, device
        self._group: Any = None
        self._sending: Any = None
        self._bucket: Mapping[str, Tensor] = {}
        self._buffer: Tensor | None = None
        self._flat: Tensor | None = None  # The part of the buffer that holds the sender's bucket, once it is packed.

    def join(self, name: str, address: str | None, rank: int, size: int) -> None:
        """Join a process group, separate from the trainer's, of the sender (rank 0) and engines on other devices."""
        if address:
            rendezvous.remember(address)
        self._group = self._sending = None
        store = open_store(self._setup, name, rank, size)
        if self._setup.on_gpu:
            self._group = dist.ProcessGroupNCCL(store, rank, size, dist.ProcessGroupNCCL.Options())
        else:
            self._group = dist.ProcessGroupGloo(store, rank, size, dist.default_pg_timeout)

    def offer(self, bucket: Mapping[str, Tensor] | None) -> Manifest | None:
        """Start sending a bucket and return its manifest. Pass None after the last bucket."""
        if self._sending is not None:
            self._sending.wait()
        self._bucket, self._flat, self._sending = bucket or {}, None, None
        file = None
        if self._setup.recipe.rollout.engine.weight_transport == "files":
            for earlier in self._setup.directory.glob(".weights-*"):
                earlier.unlink()
            file = self._setup.directory / f".weights-{uuid4().hex}"  # A network file system may cache an old name.
        if bucket is None:
            self.release()
            return None
        manifest = Manifest.of(bucket, file)
        if file:
            save_file({name: tensor.contiguous() for name, tensor in bucket.items()}, file)
        elif self._group is not None:
            self._sending = self._group.broadcast(self._packed(), 0)
        return manifest

    def share_bucket(self) -> SharedBucket | None:
        """Return a function with which an engine on the sender's device reads the offered bucket."""
        if not self._bucket:
            return None
        if self._device.type == "cuda":
            handle = reduce_tensor(self._packed())
            torch.cuda.synchronize()
            return partial(_from_cuda_handle, Manifest.of(self._bucket, None), *handle)
        # Ray puts arrays in shared memory without pickling them. NumPy has no bfloat16.
        arrays = {n: (x.reshape(-1).view(torch.uint8).numpy(), x.dtype, x.shape) for n, x in self._bucket.items()}
        return partial(_from_arrays, arrays)

    def receive(self, manifest: Manifest, shared: SharedBucket | None) -> dict[str, Tensor]:
        """Return the offered bucket's tensors, which stay valid until the next call."""
        if shared is not None:
            return shared()
        if manifest.file:
            return load_file(manifest.file, str(self._device))
        flat = self._reserve(manifest.size)
        self._group.broadcast(flat, 0).wait()
        return manifest.views(flat)

    def release(self) -> None:
        """Free the buffer after the last bucket. On a shared GPU, another process will need the memory."""
        self._buffer = None
        if self._device.type == "cuda" and self._setup.recipe.resources.colocate:
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def _reserve(self, size: int) -> Tensor:
        if self._buffer is None or len(self._buffer) < size:
            self._buffer = None  # Free the old buffer before allocating the new one.
            self._buffer = torch.empty(size, dtype=torch.uint8, device=self._device)
        return self._buffer[:size]

    def _packed(self) -> Tensor:
        if self._flat is None:
            manifest = Manifest.of(self._bucket, None)
            self._flat = self._reserve(manifest.size)
            for name, view in manifest.views(self._flat).items():
                view.copy_(self._bucket[name], non_blocking=True)
        return self._flat


def _from_cuda_handle(
    manifest: Manifest, rebuild: Callable[..., Tensor], arguments: tuple[Any, ...]
) -> dict[str, Tensor]:
    return manifest.views(rebuild(*arguments))


def _from_arrays(arrays: Mapping[str, tuple[Any, torch.dtype, torch.Size]]) -> dict[str, Tensor]:
    return {name: torch.from_dlpack(data).view(dtype).view(shape) for name, (data, dtype, shape) in arrays.items()}
