"""The map from each of a rank's parameters to its positions in the tensors that transformers names.

The code that builds a layer says which rows and columns of the stock weights it holds. That one map then serves to read
a model, to write and read checkpoints, and to gather weights.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from pawl.components.kernels.parallel_groups import Ranks
from pawl.components.trainers.snapshot import TensorShard

Reader = Callable[[str, Sequence[int], Sequence[int]], Tensor]  # Reads a box, given a name, an offset and a size.
Cut = Literal["outputs", "inputs"] | None  # The features of a linear layer that its ranks divide.


@dataclass(frozen=True)
class Block:
    """A rectangle of a parameter, which counts as a matrix whose rows run along its last axis. A vector is a column."""

    rows: range
    columns: range
    name: str
    shape: tuple[int, ...]  # The named tensor's.
    origin: tuple[int, ...]  # Where the rectangle begins in the named tensor.
    axis: int = 0  # The named tensor's axis that counts the rectangle's rows. Its last axis counts the columns.

    def shard(self, values: Tensor, row: int, column: int) -> TensorShard:
        """Name the matrix `values`, which begins at that row and column of the parameter."""
        offset, size = list(self.origin), [1] * len(self.shape)
        offset[-1] += column - self.columns.start
        offset[self.axis] += row - self.rows.start
        size[-1], size[self.axis] = values.shape[1], values.shape[0]
        return TensorShard(self.name, values.view(size), tuple(offset), self.shape)


@dataclass(frozen=True)
class ParameterPlacement:
    parameter: Tensor  # Or a buffer that the model's files hold.
    blocks: list[Block]  # They leave out the rows that pad the vocabulary.
    is_copy: bool  # Whether it duplicates what another tensor-parallel rank or another stage holds.
    replica: int  # This rank's index among the data-parallel ranks that hold the same values.
    cut: Cut = None
    gradient_ranks: Ranks = None  # Ranks that each get a part of its gradient, which Megatron does not add up.

    def shards(self, values: Tensor, start: int = 0) -> Iterator[TensorShard]:
        """Yield named views of `values`, which stand for the flattened parameter's elements from `start` on."""
        flat, width = values.detach().view(-1), row_width(self.parameter)
        for rows, columns in _rectangles(start, start + len(flat), width):
            first = rows.start * width + columns.start - start
            matrix = flat[first : first + len(rows) * len(columns)].view(len(rows), len(columns))
            for block in self.blocks:
                down, across = overlap(rows, block.rows), overlap(columns, block.columns)
                if down and across:
                    data = matrix.narrow(0, down.start - rows.start, len(down))
                    data = data.narrow(1, across.start - columns.start, len(across))
                    yield block.shard(data, down.start, across.start)

    def fill(self, values: Tensor, read: Reader, start: int = 0) -> None:
        for shard in self.shards(values, start):
            shard.values.copy_(read(shard.name, shard.offset, shard.values.shape))


def row_width(parameter: Tensor) -> int:
    return parameter.shape[-1] if parameter.ndim > 1 else 1


def stacked(lengths: Iterable[int]) -> Iterator[range]:
    """Yield consecutive ranges of these lengths, from 0 on."""
    start = 0
    for length in lengths:
        yield range(start, start := start + length)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _rectangles(start: int, stop: int, width: int) -> Iterator[tuple[range, range]]:
    """Split a slice of a flattened matrix into the end of a row, whole rows, and the beginning of a row."""
    while start < stop:
        row, column = divmod(start, width)
        length = min(width - column, stop - start)
        height = (stop - start) // width if length == width else 1
        yield range(row, row + height), range(column, column + length)
        start += height * length
