"""How the ranks that work on one microbatch divide it, and the collectives that gradients pass through."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

Ranks = dist.ProcessGroup | None  # None stands for this rank alone.


@dataclass(frozen=True)
class Division:
    context: Ranks = None  # They divide the tokens.
    vocabulary: Ranks = None  # They divide the logits.
    first_token: int = 0  # The id that this rank's first logit is for.
    multiple: int = 1  # Of the number of tokens that a rank's layers are given.
    lockstep: Ranks = None  # They must all run the model equally often.


def size_of(ranks: Ranks) -> int:
    return 1 if ranks is None else ranks.size()


def rank_in(ranks: Ranks) -> int:
    return 0 if ranks is None else ranks.rank()


def largest(values: Tensor, ranks: Ranks) -> Tensor:
    return values if ranks is None else _reduced(values.detach(), ranks, dist.ReduceOp.MAX)


def summed(values: Tensor, ranks: Ranks, used_alike: bool = True) -> Tensor:
    """If every rank then computes the same from the sum, each has the whole gradient. Otherwise they add theirs."""
    return values if ranks is None else _Sum.apply(values, ranks, used_alike)


def joined(values: Tensor, ranks: Ranks) -> Tensor:
    """All ranks' rows in rank order, of which each rank uses what it needs. They must have equally many."""
    return values if ranks is None else _Join.apply(values, ranks)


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
