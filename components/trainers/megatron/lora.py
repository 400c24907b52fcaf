"""LoRA on Megatron's layers, with the adapters that peft gives the stock model, under peft's names.

An adapter is sharded as its layer is: B with the layer's outputs, or A with its inputs. The other is replicated.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import linear
from torch.nn.utils.parametrize import ParametrizationList

from pawl.components.trainers.megatron.experts import GroupedLinear, grouped_product
from pawl.components.trainers.megatron.placement import Block, ParameterPlacement, stacked


@dataclass(frozen=True)
class Target:
    """The adapter of one weight. For E experts peft has one A, [E * rank, in], and one B, [out, rank * E]."""

    a_name: str
    b_name: str
    rank: int
    scaling: float
    is_transposed: bool = False  # Whether the weight is [experts, in, out].


class _Share(NamedTuple):
    """The experts, outputs and inputs of an adapted weight that this rank has, and how many the whole weight has."""

    experts: range
    outputs: list[range]
    inputs: range
    whole: tuple[int, int, int]

    @classmethod
    def of(cls, blocks: Sequence[Block], is_transposed: bool) -> "_Share":
        first, experts = blocks[0], [(0, *block.origin)[-3] for block in blocks]
        of_one = [block for block, expert in zip(blocks, experts, strict=True) if expert == experts[0]]
        rows = [range(block.origin[-2], block.origin[-2] + len(block.rows)) for block in of_one]
        columns = range(first.origin[-1], first.origin[-1] + len(first.columns))
        held, (count, height, width) = range(experts[0], experts[-1] + 1), (1, *first.shape)[-3:]
        if is_transposed:
            return cls(held, [columns], rows[0], (count, width, height))
        return cls(held, rows, columns, (count, height, width))

    def blocks(self, target: Target) -> tuple[list[Block], list[Block]]:
        """Return the blocks of A and of B."""
        rank, own, first, (experts, outputs, inputs) = target.rank, len(self.experts), self.experts.start, self.whole
        a_origin, b_shape = (first * rank, self.inputs.start), (outputs, rank * experts)
        a_block = Block(range(own * rank), range(len(self.inputs)), target.a_name, (experts * rank, inputs), a_origin)
        # B's columns go through all experts once for each rank of the adapter.
        runs = [(range(n * own, (n + 1) * own), n * experts + first) for n in range(rank)]
        return [a_block], [
            Block(rows, columns, target.b_name, b_shape, (span.start, column))
            for span, rows in zip(self.outputs, stacked(map(len, self.outputs)), strict=True)
            for columns, column in (runs if own < experts else [(range(rank * experts), 0)])
        ]


class _LowRank(nn.Module):
    """This rank's shard of an adapter. It takes a layer's arguments and result, and returns the adapted result."""

    def __init__(self, target: Target, share: _Share, like: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        columns, self._target = target.rank * len(share.experts), target
        self.a = nn.Parameter(like.new_empty(columns, len(share.inputs), dtype=dtype))
        self.b = nn.Parameter(like.new_empty(sum(map(len, share.outputs)), columns, dtype=dtype))


class _OfCopiedLinear(_LowRank):
    def forward(self, arguments: tuple[Tensor], outputs: Tensor) -> Tensor:
        return outputs + linear(linear(*arguments, self.a) * self._target.scaling, self.b)


class _OfRouter(_LowRank):
    """The stock router multiplies by its weight itself, so the adapter changes the weight that it is given."""

    def forward(self, arguments: tuple[()], weight: Tensor) -> Tensor:
        return weight + self.b.float() @ self.a.float() * self._target.scaling


class _OfExperts(_LowRank):
    def forward(self, arguments: tuple[Tensor, Tensor], outputs: Tensor) -> Tensor:
        (inputs, ends), rank = arguments, self._target.rank
        narrow = grouped_product(inputs, self.a.unflatten(0, (-1, rank)).mT, ends) * self._target.scaling
        return outputs + grouped_product(narrow, self.b.unflatten(1, (rank, -1)).permute(2, 1, 0).contiguous(), ends)


class _OfDividedLinear(_LowRank):
    rows: Tensor | None = None  # The layer's outputs that it changes, if the layer joins several stock ones.
    exchange: Any

    def forward(self, arguments: tuple[Tensor], result: tuple[Tensor, Any]) -> tuple[Tensor, Any]:
        outputs, bias = result
        change = linear(self.exchange(linear(*arguments, self.a)) * self._target.scaling, self.b)
        return outputs + change if self.rows is None else outputs.index_add(-1, self.rows, change), bias


# The communication between A and B, by the features that the ranks divide and by whether they divide the tokens.
_EXCHANGES = {
    ("outputs", False): tensor_parallel.copy_to_tensor_model_parallel_region,
    ("outputs", True): tensor_parallel.gather_from_sequence_parallel_region,
    ("inputs", False): tensor_parallel.reduce_from_tensor_model_parallel_region,
    ("inputs", True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
}


class Lora:
    """A stage's adapters. `targets` are keyed by the adapted weight's name."""

    def __init__(self, stage: Any, targets: Mapping[str, Target]) -> None:
        self.placements: list[ParameterPlacement] = []
        self._is_on, self._config, self._groups = True, stage.config, stage.pg_collection
        owners = {x: module for module in stage.modules() for x in module.parameters(recurse=False)}
        for base in stage.placements:
            for name in dict.fromkeys(block.name for block in base.blocks if block.name in targets):
                layer, blocks = owners[base.parameter], [block for block in base.blocks if block.name == name]
                adapter = self._build(targets[name], layer, base, blocks)
                layer.add_module(f"adapter_{len(self.placements)}", adapter)
                layer.register_forward_hook(partial(self._adapt, adapter))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def _adapt(self, adapter: _LowRank, layer: nn.Module, arguments: tuple, result: Any) -> Any:
        return adapter(arguments, result) if self._is_on else result

    def _build(self, target: Target, layer: nn.Module, base: ParameterPlacement, blocks: list[Block]) -> _LowRank:
        share, like = _Share.of(blocks, target.is_transposed), base.parameter
        is_expert, divides_tokens = isinstance(layer, GroupedLinear), self._config.sequence_parallel
        sizes = target, share, like, self._config.params_dtype
        if is_expert:  # The token dispatcher communicates for the experts.
            adapter: _LowRank = _OfExperts(*sizes)
        elif base.cut is None:
            adapter = _OfRouter(*sizes) if isinstance(layer, ParametrizationList) else _OfCopiedLinear(*sizes)
        else:
            adapter = _OfDividedLinear(*sizes)
            adapter.exchange = _EXCHANGES[base.cut, divides_tokens]
            if len(adapter.b) < len(like):
                adapter.rows = torch.tensor([row for block in blocks for row in block.rows], device=like.device)

        ranks = self._groups.expt_tp if is_expert else self._groups.tp
        a_blocks, b_blocks = share.blocks(target)
        for parameter, placed, cut in ((adapter.a, a_blocks, "inputs"), (adapter.b, b_blocks, "outputs")):
            vars(parameter)["allreduce"] = not is_expert  # This selects the group that Megatron reduces it over.
            is_copied = ranks.size() > 1 and base.cut != cut
            summing = ranks if is_copied and (is_expert or divides_tokens) else None
            is_copy = is_copied and ranks.rank() > 0
            self.placements.append(ParameterPlacement(parameter, placed, is_copy, base.replica, None, summing))
        return adapter
