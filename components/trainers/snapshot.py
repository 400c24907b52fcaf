"""Snapshots of tensor shards, which one thread writes while another trains, and which any layout can read.

state-00003-00000.safetensors    some of rank 3's shards
state-00003.json                 for each of its shards: file, key, tensor, offset, size and the tensor's shape

Weights change only in an optimiser step, so nothing is copied unless that step comes before the writing ends.
"""

import math
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from pawl.components.core import files
from pawl.components.errors import DamagedError
from pawl.components.models.named_weights import in_buckets

WEIGHTS = "weights"  # The prefix of the weights' names. An optimiser's state has its role as the prefix.
_FILE_BYTES = 128 << 20


@dataclass(frozen=True)
class TensorShard:
    """The `values` at `offset` in a tensor of `shape`. Each element must be in exactly one shard of one rank."""

    name: str
    values: Tensor
    offset: Sequence[int]
    shape: Sequence[int]

    @classmethod
    def whole(cls, name: str, values: Tensor) -> "TensorShard":
        return cls(name, values, [0] * values.ndim, values.shape)


class Snapshot:
    """One rank's shards, waiting to be written. Host tensors are not copied unless `detach` is called."""

    def __init__(self, shards: Iterable[TensorShard] = (), rank: int = 0) -> None:
        by_key = {f"{shard.name}@{list(shard.offset)}": shard for shard in shards if shard.values.numel()}
        on_host = ((key, shard.values.detach().cpu().contiguous()) for key, shard in by_key.items())
        self._stem, self._waiting = f"state-{rank:05d}", deque(in_buckets(on_host, _FILE_BYTES))
        described = {key: [x.name, list(x.offset), list(x.values.shape), list(x.shape)] for key, x in by_key.items()}
        self._index = {
            f"{self._stem}-{number:05d}.safetensors": {key: described[key] for key in tensors}
            for number, tensors in enumerate(self._waiting)
        }
        self._is_detached = False
        self._queue_lock, self._writing_lock = threading.Lock(), threading.Lock()

    def write(self, folder: Path) -> list[Path]:
        for name in self._index:
            with self._queue_lock:
                tensors = self._waiting.popleft()
                self._writing_lock.acquire()
            try:
                save_file(tensors, folder / name)
            finally:
                self._writing_lock.release()
        (folder / f"{self._stem}.json").write_text(files.record_text({"files": self._index}))
        return [folder / name for name in (*self._index, f"{self._stem}.json")]

    def detach(self) -> None:
        """Copy the tensors that are not written yet, after waiting for the current file. Call before they change."""
        if not self._is_detached:
            self._is_detached = True
            with self._queue_lock, self._writing_lock:
                for tensors in self._waiting:
                    tensors.update({key: tensor.clone() for key, tensor in tensors.items()})


class StoredSnapshot:
    """A reader of the shards that all ranks wrote into one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shards: dict[str, list[tuple[str, str, list[int], list[int]]]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for index in sorted(folder.glob("state-*.json")):
            for file, described in files.parse_record(index.read_bytes(), index)["files"].items():
                for key, (name, offset, size, shape) in described.items():
                    self._shards.setdefault(name, []).append((file, key, offset, size))
                    self.shapes[name] = tuple(shape)

    def read(self, name: str, offset: Sequence[int] | None = None, size: Sequence[int] | None = None) -> Tensor:
        """Return a copy of the whole tensor, or of one box in it. Only the bytes in the box are read."""
        if name not in self.shapes:
            raise DamagedError(f"{self._folder} lacks {name}")
        size = self.shapes[name] if size is None else size
        offset, result, found = offset or [0] * len(size), None, 0
        for file, key, its_offset, its_size in self._shards[name]:
            low = [max(pair) for pair in zip(offset, its_offset, strict=True)]
            high = [min(a + m, b + n) for a, m, b, n in zip(offset, size, its_offset, its_size, strict=True)]
            if all(a < b for a, b in zip(low, high, strict=True)):
                with safe_open(self._folder / file, "pt") as stored:
                    values = stored.get_tensor(key)[_box(low, high, its_offset)]  # A view of the mapped file.
                    result = values.new_empty(size) if result is None else result
                    result[_box(low, high, offset)] = values
                found += values.numel()
        if found != math.prod(size):
            raise DamagedError(f"{self._folder} has {found} of {math.prod(size)} numbers of {name} at {list(offset)}")
        return torch.empty(size) if result is None else result


def _box(low: Sequence[int], high: Sequence[int], origin: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(a - start, b - start) for a, b, start in zip(low, high, origin, strict=True))
