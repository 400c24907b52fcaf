"""The offloading of tensors from a device and back, through pinned host buffers that are allocated once.

Only a tensor's storage is freed, so its views stay valid, and so do the references that FSDP2 and Megatron hold.
"""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage

_SLAB_BYTES = 1 << 30
_ALIGNMENT = 256

_offloaded: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()  # The host bytes of each emptied storage.


def readable(tensor: Tensor) -> Tensor:
    """Return the tensor itself or, while it is offloaded, a view of its values in host memory."""
    host = _offloaded.get(tensor.untyped_storage()) if _offloaded else None
    if host is None:
        return tensor
    values = host.view(tensor.dtype)
    return values.as_strided(tensor.shape, tensor.stride(), values.storage_offset() + tensor.storage_offset())


class CpuOffloader:
    """A helper that frees the device memory of one worker's tensors while another worker uses the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: WeakKeyDictionary[UntypedStorage, Tensor] = WeakKeyDictionary()
        self._emptied: dict[UntypedStorage, int] = {}  # The size in bytes that each emptied storage had.

    def offload(self, tensors: Iterable[Tensor], are_frozen: bool = False) -> None:
        """Move tensors to the host. Until `restore`, read them only by `readable`. Frozen ones are copied only once."""
        storages = self._storages(tensors)
        new = self._allocate([storage for storage in storages if storage not in self._buffers])
        for storage in new if are_frozen else storages:
            self._buffers[storage][: storage.nbytes()].copy_(_as_bytes(storage), non_blocking=True)
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
        for storage in storages:
            _offloaded[storage] = self._buffers[storage]
            self._empty(storage)

    def discard(self, tensors: Iterable[Tensor]) -> None:
        """Free tensors that will be overwritten before they are next read. `restore` leaves their values undefined."""
        for storage in self._storages(tensors):
            self._empty(storage)

    def restore(self, tensors: Iterable[Tensor] | None = None) -> None:
        """Give device memory back to `tensors`, or by default to all that were offloaded or discarded."""
        wanted = self._emptied if tensors is None else dict.fromkeys(x.untyped_storage() for x in tensors)
        for storage in [storage for storage in wanted if storage in self._emptied]:
            storage.resize_(size := self._emptied.pop(storage))
            if (host := _offloaded.pop(storage, None)) is not None:
                _as_bytes(storage).copy_(host[:size], non_blocking=True)

    def _storages(self, tensors: Iterable[Tensor]) -> list[UntypedStorage]:
        on_device = (tensor.untyped_storage() for tensor in tensors if tensor.device.type == self._device.type)
        # Host memory that NumPy has looked at cannot be resized, and so it stays.
        return [storage for storage in dict.fromkeys(on_device) if storage.nbytes() and storage.resizable()]

    def _empty(self, storage: UntypedStorage) -> None:
        self._emptied[storage] = storage.nbytes()
        storage.resize_(0)

    def _allocate(self, storages: list[UntypedStorage]) -> list[UntypedStorage]:
        """Cut host buffers from slabs whose sizes are powers of two, to which torch rounds pinned allocations."""
        sizes = {storage: storage.nbytes() + -storage.nbytes() % _ALIGNMENT for storage in storages}
        unplaced, free = sum(sizes.values()), list[Tensor]()
        for storage in sorted(storages, key=sizes.__getitem__, reverse=True):
            size = sizes[storage]
            slab = next((index for index, rest in enumerate(free) if len(rest) >= size), len(free))
            if slab == len(free):
                length = 1 << (max(size, min(unplaced, _SLAB_BYTES)) - 1).bit_length()
                free.append(torch.empty(length, dtype=torch.uint8, pin_memory=self._device.type == "cuda"))
            self._buffers[storage], free[slab] = free[slab][:size], free[slab][size:]
            unplaced -= size
        return storages


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
