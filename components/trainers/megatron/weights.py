"""The policy's weights as the stock model has them, put together one tensor at a time on the first rank."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from pawl.components.trainers.megatron.original import Original
from pawl.components.trainers.megatron.shelf import Shelf
from pawl.components.trainers.model_writer import write_model
from pawl.components.trainers.snapshot import Piece


class WholeWeights:
    """`pieces` are views of what this rank has, and no other rank is given. All ranks make the same calls."""

    def __init__(self, original: Original, pieces: Iterable[Piece], shelf: Shelf, device: torch.device) -> None:
        self._original, self._shelf, self._device = original, shelf, device
        self._pieces: dict[str, list[Piece]] = {}
        for piece in pieces:
            self._pieces.setdefault(piece.name, []).append(piece)

    def stream(self, dtype: torch.dtype, frozen_from_files: bool = False) -> Iterator[tuple[str, Tensor]]:
        """With the adapters merged. The stages hold what is frozen only in the computing precision."""
        original = self._original
        for stock_name, shape in original.stock_shapes.items():
            name, target = original.trained_as(stock_name), original.targets.get(stock_name)
            if frozen_from_files and name not in original.trained:
                weight = self._from_files(name)
            else:
                weight = self._gather(name, torch.float32 if target else dtype)
            if target:
                a, b = (self._gather(x, torch.float32) for x in (target.a_name, target.b_name))
                weight = weight + target.change(a, b).view(shape) if dist.get_rank() == 0 else weight
            yield stock_name, weight.to(dtype)

    def export(self, folder: Path) -> None:
        model, tensors = self._original.model, self.stream(torch.float32, frozen_from_files=True)
        write_model(folder, model.module, model.weights(), tensors, dist.get_rank() == 0)

    def export_adapter(self, folder: Path) -> None:
        tensors = ((name, self._gather(name, torch.float32)) for name in self._original.trained)
        kept = {name: x.cpu() for name, x in tensors if dist.get_rank() == 0}
        if kept:
            self._original.save_adapter(folder, kept)

    def _gather(self, name: str, dtype: torch.dtype) -> Tensor:
        """By a sum with zeros, which needs no connection between every rank and the first."""
        whole = torch.zeros(self._original.shapes[name], dtype=dtype, device=self._device)
        for piece in self._pieces.get(name, ()):
            box = (slice(start, start + size) for start, size in zip(piece.offset, piece.values.shape, strict=True))
            whole[tuple(box)] = self._shelf.readable(piece.values)
        dist.reduce(whole, 0)
        return whole

    def _from_files(self, name: str) -> Tensor:
        shape = self._original.shapes[name]
        if dist.get_rank():
            return torch.empty(shape, device="meta")
        return self._original.read(name, [0] * len(shape), shape).to(self._device, torch.float32)
