"""Tensors that one thread writes to files while another goes on training.

Weights change only in an optimiser step, so nothing is copied unless that step comes before the writing ends.
"""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

_SHARD_BYTES = 128 << 20


def in_buckets(tensors: Iterable[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Only a lone tensor exceeds `max_bytes`."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > max_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


class Snapshot:
    def __init__(self, tensors: Iterable[tuple[str, Tensor]] = ()) -> None:
        on_host = ((name, tensor.detach().cpu().contiguous()) for name, tensor in tensors)
        self._shards = deque(in_buckets(on_host, _SHARD_BYTES))
        self._is_detached = False
        self._queue_lock, self._writing_lock = threading.Lock(), threading.Lock()

    def write(self, folder: Path) -> list[Path]:
        paths = [folder / f"state-{number:05d}.safetensors" for number in range(len(self._shards))]
        for path in paths:
            with self._queue_lock:
                shard = self._shards.popleft()
                self._writing_lock.acquire()
            try:
                save_file(shard, path)
            finally:
                self._writing_lock.release()
        return paths

    def detach(self) -> None:
        """Call before the tensors change. It waits for the one shard that is being written, and copies the rest."""
        if not self._is_detached:
            self._is_detached = True
            with self._queue_lock, self._writing_lock:
                for shard in self._shards:
                    shard.update({name: tensor.clone() for name, tensor in shard.items()})


def read_snapshot(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in sorted(folder.glob("state-*.safetensors")):
        with safe_open(path, "pt") as shard:
            yield from ((name, shard.get_tensor(name)) for name in shard.keys())  # noqa: SIM118 (not a dict)
