"""Moving tensors to host memory without breaking the views that Megatron keeps of its buffers."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Shelf:
    def __init__(self) -> None:
        self._emptied: dict[int, tuple[UntypedStorage, int, UntypedStorage | None]] = {}

    def put(self, tensors: Iterable[Tensor], keep: bool = True) -> None:
        """Free the memory under the tensors. Until `restore` they may be read only through `readable`."""
        for storage in (tensor.untyped_storage() for tensor in tensors):
            if id(storage) not in self._emptied:
                size = storage.nbytes()
                self._emptied[id(storage)] = storage, size, UntypedStorage(size).copy_(storage) if keep else None
                storage.resize_(0)

    def readable(self, tensor: Tensor) -> Tensor:
        if id(tensor.untyped_storage()) not in self._emptied:
            return tensor
        *_, kept = self._emptied[id(tensor.untyped_storage())]
        assert kept is not None
        return torch.empty(0, dtype=tensor.dtype).set_(kept, tensor.storage_offset(), tensor.shape, tensor.stride())

    def restore(self) -> None:
        while self._emptied:
            storage, size, kept = self._emptied.popitem()[1]
            storage.resize_(size)
            if kept is not None:
                storage.copy_(kept)
