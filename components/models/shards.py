"""Helpers for tensors that may be sharded over ranks. Each treats a plain tensor as its only shard."""

import math
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

from pawl.components.models.offload import readable

BoxReader = Callable[[Sequence[int], Sequence[int]], Tensor]  # Reads the values in a box, given its offset and size.


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard, sharing its memory. While the shard is offloaded, return its copy on the host."""
    return readable(tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()


def on_device(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the plain tensors that hold this rank's memory, for a `CpuOffloader`."""
    return [tensor._local_tensor if isinstance(tensor, DTensor) else tensor for tensor in tensors]


def offset_of(tensor: Tensor) -> list[int]:
    """Return the offset of this rank's shard in the whole tensor."""
    offset, size = [0] * tensor.ndim, list(tensor.shape)
    if isinstance(tensor, DTensor):
        cuts = [(axis, cut) for axis, cut in enumerate(tensor.placements) if hasattr(cut, "dim")]
        # FSDP2 cuts what tensor or expert parallelism has left, which it marks with another kind of shard.
        for axis, cut in sorted(cuts, key=lambda item: type(item[1]) is not Shard):
            width = -(-size[cut.dim] // tensor.device_mesh.size(axis))
            start = min(width * tensor.device_mesh.get_local_rank(axis), size[cut.dim])
            offset[cut.dim] += start
            size[cut.dim] = min(width, size[cut.dim] - start)
    return offset


def count_shards(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(tensor.device_mesh.size(axis) for axis, x in enumerate(tensor.placements) if hasattr(x, "dim"))


def box(offset: Sequence[int], size: Sequence[int]) -> tuple[slice, ...]:
    """Return the index that selects `size` elements from `offset` on, along each axis."""
    return tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))


def fill(tensor: Tensor, source: Tensor | BoxReader) -> None:
    """Copy this rank's shard from `source`, which is the whole tensor or a function that reads a box of it."""
    shard, offset = local(tensor), offset_of(tensor)
    shard.copy_(source[box(offset, shard.shape)] if isinstance(source, Tensor) else source(offset, shard.shape))


def gathered(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return the whole tensor on every rank. The shards may be offloaded to host memory."""
    if not isinstance(tensor, DTensor):
        return local(tensor).to(dtype=dtype)
    mesh, shape, stride = tensor.device_mesh, tensor.shape, tensor.stride()
    shard = local(tensor).to(mesh.device_type, dtype)
    return DTensor.from_local(shard, mesh, tensor.placements, shape=shape, stride=stride).full_tensor()
