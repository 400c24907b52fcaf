"""Memory that Pawl writes a bucket of weights to, and that the engine's ranks read with `child/buckets.py`."""

import mmap
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

_ALIGNMENT = 256


class Staging:
    """On a GPU it is shared by CUDA IPC. On the host it is a file without a name, so nothing outlives a kill."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._memory: Tensor | None = None
        self._file: Any = None

    def write(self, bucket: Mapping[str, Tensor]) -> dict[str, Any]:
        """Returns where the tensors are, until the next call."""
        places, end = [], 0
        for name, tensor in bucket.items():
            places.append((name, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), end))
            end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        memory = self._reserve(max(end, _ALIGNMENT))
        for tensor, (*_, start) in zip(bucket.values(), places, strict=True):
            memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        if self._device.type != "cuda":
            return {"tensors": places, "path": f"/proc/{os.getpid()}/fd/{self._file.fileno()}"}
        torch.cuda.synchronize(self._device)
        return {"tensors": places, "cuda": tuple(memory.untyped_storage()._share_cuda_())}

    def release(self) -> None:
        self._memory = None
        if self._file:
            self._file.close()
        if self._device.type == "cuda":  # The engine is another process, and may want this memory.
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def _reserve(self, size: int) -> Tensor:
        if self._memory is None or len(self._memory) < size:
            self.release()
            if self._device.type == "cuda":
                self._memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            else:
                self._file = os.fdopen(os.memfd_create("pawl-weights"), "r+b", buffering=0)
                self._file.truncate(size)
                self._memory = torch.frombuffer(mmap.mmap(self._file.fileno(), size), dtype=torch.uint8)
        return self._memory
