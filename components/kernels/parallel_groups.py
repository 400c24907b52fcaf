"""The groups of ranks that divide one microbatch among them, and collectives that gradients pass through."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Ranks = dist.ProcessGroup | None  # None stands for this rank alone.


@dataclass(frozen=True)
class ModelParallelGroups:
    context: Ranks = None  # These ranks divide the tokens.
    vocabulary: Ranks = None  # These ranks divide the logits.
    first_token: int = 0  # The token id of this rank's first logit.
    multiple: int = 1  # The number of tokens that a rank's layers are given must be a multiple of this.
    lockstep: Ranks = None  # These ranks must all run the model equally often.


def size_of(ranks: Ranks) -> int:
    return 1 if ranks is None else ranks.size()


def rank_in(ranks: Ranks) -> int:
    return 0 if ranks is None else ranks.rank()


def largest(values: Tensor, ranks: Ranks) -> Tensor:
    return values if ranks is None else _reduced(values.detach(), ranks, dist.ReduceOp.MAX)


def summed(values: Tensor, ranks: Ranks, used_alike: bool = True) -> Tensor:
    """Sum over the ranks. The backward pass sums the gradients too, unless all ranks use the result alike."""
    return values if ranks is None else _Sum.apply(values, ranks, used_alike)


def joined(values: Tensor, ranks: Ranks) -> Tensor:
    """Concatenate all ranks' rows in rank order, with gradients. Every rank must have the same number of rows."""
    return values if ranks is None else _Join.apply(values, ranks)


def exchanged(values: Tensor, ranks: Ranks) -> Tensor:
    """Send each rank its equal share of the rows, and concatenate those received in rank order, with gradients."""
    return values if ranks is None else _Exchange.apply(values, ranks)


def _reduced(values: Tensor, ranks: dist.ProcessGroup, operation: Any = dist.ReduceOp.SUM) -> Tensor:
    values = values.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(values, operation, ranks)
    return values


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ranks: dist.ProcessGroup, used_alike: bool) -> Tensor:
        ctx.ranks = None if used_alike else ranks
        return _reduced(values, ranks)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return gradients[0] if ctx.ranks is None else _reduced(gradients[0], ctx.ranks), None, None


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ranks: dist.ProcessGroup) -> Tensor:
        ctx.ranks, ctx.shape = ranks, values.shape
        whole = values.new_empty(len(values) * ranks.size(), *values.shape[1:])
        dist.all_gather_single(whole, values.contiguous(), ranks)
        return whole

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        own = gradients[0].new_empty(ctx.shape)
        dist.reduce_scatter_single(own, gradients[0].contiguous(), group=ctx.ranks)
        return own, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, ranks: dist.ProcessGroup) -> Tensor:
        ctx.ranks, received = ranks, values.new_empty(values.shape)
        dist.all_to_all_single(received, values.contiguous(), group=ranks)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return exchanged(gradients[0], ctx.ranks), None
