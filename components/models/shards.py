"""Tensors that may be sharded over ranks. On a plain tensor each of these does the plain thing."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Shard

BoxReader = Callable[[Sequence[int], Sequence[int]], Tensor]  # From an offset and a size to those values.


def local(tensor: Tensor) -> Tensor:
    """This rank's part, sharing its memory."""
    return tensor.detach().to_local() if isinstance(tensor, DTensor) else tensor.detach()  # type: ignore[attr-defined]


def offset_of(tensor: Tensor) -> list[int]:
    """Where this rank's part stands in the whole."""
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


def count_parts(tensor: Tensor) -> int:
    if not isinstance(tensor, DTensor):
        return 1
    return math.prod(tensor.device_mesh.size(axis) for axis, x in enumerate(tensor.placements) if hasattr(x, "dim"))


def fill(tensor: Tensor, source: Tensor | BoxReader) -> None:
    """From the whole, which every rank has or can read a box of."""
    part, offset = local(tensor), offset_of(tensor)
    if isinstance(source, Tensor):
        part.copy_(source[tuple(slice(start, start + size) for start, size in zip(offset, part.shape, strict=True))])
    else:
        part.copy_(source(offset, part.shape))


def gathered(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The whole, on every rank. The parts may be resting in host memory."""
    if not isinstance(tensor, DTensor):
        return tensor.detach().to(dtype=dtype)
    mesh, shape, stride = tensor.device_mesh, tensor.shape, tensor.stride()
    part = local(tensor).to(mesh.device_type, dtype)
    return DTensor.from_local(part, mesh, tensor.placements, shape=shape, stride=stride).full_tensor()
