"""Where each of a rank's parameters lies in the tensors that transformers has names for.

Megatron's sharded state dict says which part of its own tensors a rank holds. Restated in transformers' terms, that
one map serves to read a model, to write and read checkpoints, and to gather weights.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core.dist_checkpointing.mapping import ShardedTensorFactory
from torch import Tensor
from torch.nn import Parameter

from pawl.components.trainers.snapshot import Piece

Reader = Callable[[str, Sequence[int], Sequence[int]], Tensor]  # From a name, an offset and a size to those values.

_RENAMED = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "decoder.layers": "model.layers",
    "self_attention.linear_proj": "self_attn.o_proj",
    "self_attention.q_layernorm": "self_attn.q_norm",
    "self_attention.k_layernorm": "self_attn.k_norm",
    "pre_mlp_layernorm": "post_attention_layernorm",
    "mlp.linear_fc2": "mlp.down_proj",
    "mlp.router": "mlp.gate",
    "experts.experts.linear_fc1.weight": "experts.gate_up_proj",
    "experts.experts.linear_fc2.weight": "experts.down_proj",
}
_MEGATRON_NAME = re.compile("|".join(map(re.escape, _RENAMED)))


@dataclass(frozen=True)
class Block:
    """A rectangle of a parameter, in which a vector counts as one column."""

    rows: range
    columns: range
    name: str
    shape: tuple[int, ...]  # Of the named tensor: a vector, a matrix, or a matrix for each expert.
    row: int  # Where the rectangle begins in it.
    column: int = 0
    expert: int = 0


@dataclass(frozen=True)
class Placement:
    parameter: Parameter
    blocks: list[Block]  # They leave out the rows that pad the vocabulary.
    is_copy: bool  # Of what another tensor-parallel rank or another stage holds.
    replica: int  # Among the data-parallel ranks that hold the same.

    def pieces(self, values: Tensor, start: int = 0) -> Iterator[Piece]:
        """Views of `values`, which stand for the flattened parameter's elements from `start` on."""
        flat, width = values.detach().view(-1), self.parameter.shape[1:].numel()
        for rows, columns in _rectangles(start, start + len(flat), width):
            first = rows.start * width + columns.start - start
            matrix = flat[first : first + len(rows) * len(columns)].view(len(rows), len(columns))
            for block in self.blocks:
                down, across = _overlap(rows, block.rows), _overlap(columns, block.columns)
                if down and across:
                    data = matrix.narrow(0, down.start - rows.start, len(down))
                    data = data.narrow(1, across.start - columns.start, len(across))
                    row = block.row + down.start - block.rows.start
                    column = block.column + across.start - block.columns.start
                    forms = (data[:, 0], (row,)), (data, (row, column)), (data[None], (block.expert, row, column))
                    data, offset = forms[len(block.shape) - 1]
                    yield Piece(block.name, data, offset, block.shape)

    def fill(self, values: Tensor, read: Reader, start: int = 0) -> None:
        for piece in self.pieces(values, start):
            piece.values.copy_(read(piece.name, piece.offset, piece.values.shape))


def place(model: Any, shapes: Mapping[str, tuple[int, ...]], output_name: str) -> list[Placement]:
    """`shapes` are those of the whole tensors, and `output_name` is the name of the output layer's weight."""
    placements = []
    for entry in model.sharded_state_dict(metadata={"non_homogeneous_layers": True}).values():
        if not isinstance(entry.data, Parameter):
            continue
        blocks, top = [], 0
        for shard in entry.build() if isinstance(entry, ShardedTensorFactory) else [entry]:
            expert = shard.global_offset[0] if shard.prepend_axis_num else 0
            first, column = (*shard.global_offset[shard.prepend_axis_num :], 0)[:2]
            height, width = (*shard.local_shape, 1)[:2]
            key = output_name if shard.key == "output_layer.weight" else shard.key
            band_start = 0
            for name, taken in _bands(_MEGATRON_NAME.sub(lambda x: _RENAMED[x[0]], key), shapes, model.config):
                if held := _overlap(range(band_start, band_start + len(taken)), range(first, first + height)):
                    rows, row = range(held.start - first + top, held.stop - first + top), taken[held.start - band_start]
                    blocks.append(Block(rows, range(width), name, shapes[name], row, column, expert))
                band_start += len(taken)
            top += height
        *model_parallel, replica = entry.replica_id
        placements.append(Placement(entry.data, blocks, any(model_parallel), replica))
    return placements


def _bands(key: str, shapes: Mapping[str, tuple[int, ...]], config: Any) -> Iterator[tuple[str, range]]:
    """The rows of transformers' tensors that make up one of Megatron's, from top to bottom."""
    if "linear_qkv" in key:  # Each group of query heads is followed by its key and its value.
        for group in range(config.num_query_groups):
            for letter in "qkv":
                name = key.replace("self_attention.linear_qkv", f"self_attn.{letter}_proj")
                height = shapes[name][0] // config.num_query_groups
                yield name, range(group * height, (group + 1) * height)
    else:
        names = [key.replace("linear_fc1", x) for x in ("gate_proj", "up_proj")] if "linear_fc1" in key else [key]
        yield from ((name, range(shapes[name][-2:][0])) for name in names)


def _rectangles(start: int, stop: int, width: int) -> Iterator[tuple[range, range]]:
    """A stretch of a flattened matrix, as the end of a row, whole rows, and the beginning of a row."""
    while start < stop:
        row, column = divmod(start, width)
        length = min(width - column, stop - start)
        height = (stop - start) // width if length == width else 1
        yield range(row, row + height), range(column, column + length)
        start += height * length


def _overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))
