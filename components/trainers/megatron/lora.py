"""LoRA on Megatron's layers, with the adapters that peft gives the stock model, under peft's names.

An adapter is divided as its layer is: B with the layer's outputs, or A with its inputs. The other is a copy on each of
the layer's ranks.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear

from pawl.components.trainers.megatron.placement import Block, Placement


@dataclass(frozen=True)
class Target:
    """The adapter of one weight. For E experts peft has one A, [E * rank, in], and one B, [out, rank * E]."""

    a_name: str
    b_name: str
    rank: int
    scaling: float

    def change(self, a: Tensor, b: Tensor) -> Tensor:
        """[experts, out, in], to add to the weight."""
        a, b = a.unflatten(0, (-1, self.rank)), b.unflatten(1, (self.rank, -1))
        return torch.einsum("ore,eri->eoi", b, a) * self.scaling


class _LowRank(torch.nn.Module):
    """This rank's part of an adapter, for the rows of the layer that `blocks` name."""

    def __init__(self, target: Target, blocks: Sequence[Block], experts: int, like: Tensor, exchange: Any) -> None:
        super().__init__()
        rows = [row for block in blocks for row in block.rows]
        self.a = Parameter(like.new_empty(experts * target.rank, like.shape[1]))
        self.b = Parameter(like.new_empty(len(rows), target.rank * experts))
        self._rows = torch.tensor(rows, device=like.device) if len(rows) < len(like) else None
        self._target, self._exchange = target, exchange

    def forward(self, inputs: Tensor, outputs: Tensor, expert: int) -> Tensor:
        rank = self._target.rank
        narrow = self._exchange(linear(inputs, self.a.unflatten(0, (-1, rank))[expert]))
        change = linear(narrow * self._target.scaling, self.b.unflatten(1, (rank, -1))[:, :, expert])
        return outputs + change if self._rows is None else outputs.index_add(-1, self._rows, change)


class Lora:
    """`targets` are by the name of the weight that each changes, and `base` places the stage's own weights."""

    def __init__(self, stage: Any, base: Sequence[Placement], targets: Mapping[str, Target]) -> None:
        self.placements: list[Placement] = []
        self._is_on = True
        self._partial: list[tuple[Any, dist.ProcessGroup]] = []  # Copies that get part of their gradient on each rank.
        owners = {id(x): (path, module) for path, module in stage.named_modules() for x in module.parameters(False)}
        by_name: dict[str, list[Placement]] = {}  # One placement for each of this rank's experts.
        for placement in base:
            for name in dict.fromkeys(block.name for block in placement.blocks if block.name in targets):
                by_name.setdefault(name, []).append(placement)
        for name, placements in by_name.items():
            paths, layers = zip(*(owners[id(x.parameter)] for x in placements), strict=True)
            blocks = [block for block in placements[0].blocks if block.name == name]
            adapter = self._build(targets[name], placements, blocks, paths[0], stage.config.sequence_parallel)
            layers[0].add_module(f"adapter_{len(self.placements)}", adapter)
            for expert, layer in enumerate(layers):
                if paths[0].endswith("router"):
                    layer.gating = partial(self._route, adapter, layer.gating)
                else:
                    layer.register_forward_hook(partial(self._add, adapter, expert))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self._is_on = False
        try:
            yield
        finally:
            self._is_on = True

    def complete_gradients(self) -> None:
        for parameter, ranks in self._partial:
            dist.all_reduce(parameter.main_grad, group=ranks)

    def _add(self, adapter: _LowRank, expert: int, layer: Any, inputs: tuple, result: tuple) -> tuple:
        return (adapter(inputs[0], result[0], expert), *result[1:]) if self._is_on else result

    def _route(self, adapter: _LowRank, gating: Any, inputs: Tensor) -> Tensor:
        return adapter(inputs, gating(inputs), 0) if self._is_on else gating(inputs)

    def _build(
        self, target: Target, base: Sequence[Placement], blocks: Sequence[Block], path: str, divides_tokens: bool
    ) -> _LowRank:
        cuts_inputs, is_router = path.endswith(("linear_proj", "linear_fc2")), path.endswith("router")
        is_expert, ranks = ".experts." in path, parallel_state.get_tensor_model_parallel_group()
        if is_expert or is_router:  # The dispatcher does the exchanging for experts, and a router is not divided.
            ranks, exchange = parallel_state.get_expert_tensor_parallel_group() if is_expert else ranks, _unchanged
        else:
            exchange = _EXCHANGES[cuts_inputs, divides_tokens]
        adapter = _LowRank(target, blocks, len(base), base[0].parameter, exchange)
        a_blocks, b_blocks = _adapter_blocks(target, blocks, len(base))
        for parameter, placed, is_cut in ((adapter.a, a_blocks, cuts_inputs), (adapter.b, b_blocks, not cuts_inputs)):
            is_copied = ranks.size() > 1 and (is_router or not is_cut)
            vars(parameter)["allreduce"] = not is_expert  # Among which data-parallel ranks Megatron reduces it.
            self.placements.append(Placement(parameter, placed, is_copied and ranks.rank() > 0, base[0].replica))
            if is_copied and (is_expert or divides_tokens):
                self._partial.append((parameter, ranks))
        return adapter


def _adapter_blocks(target: Target, blocks: Sequence[Block], experts: int) -> tuple[list[Block], list[Block]]:
    """Of A and of B, from the blocks of the weight, which are those of this rank's first expert."""
    first, rank = blocks[0], target.rank
    all_experts, height, width = (1, *first.shape)[-3:]
    a_shape, b_shape = (all_experts * rank, width), (height, rank * all_experts)
    a_block = Block(range(experts * rank), first.columns, target.a_name, a_shape, first.expert * rank, first.column)
    # B's columns go through all experts once for each rank of the adapter.
    runs = [(range(n * experts, (n + 1) * experts), n * all_experts + first.expert) for n in range(rank)]
    b_blocks, top = [], 0
    for block in blocks:
        for columns, column in runs if experts < all_experts else [(range(rank * experts), 0)]:
            rows = range(top, top + len(block.rows))
            b_blocks.append(Block(rows, columns, target.b_name, b_shape, block.row, column))
        top += len(block.rows)
    return [a_block], b_blocks


def _unchanged(values: Tensor) -> Tensor:
    return values


# What happens between A and B, by whether the layer's inputs are cut and whether the tokens are.
_EXCHANGES = {
    (False, False): tensor_parallel.copy_to_tensor_model_parallel_region,
    (False, True): tensor_parallel.gather_from_sequence_parallel_region,
    (True, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
    (True, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
}
