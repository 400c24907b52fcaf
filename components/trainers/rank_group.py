"""The coordination between the ranks of a torch trainer."""

from collections.abc import Iterator, Mapping, Sequence

import torch

from pawl.components.kernels.parallel_groups import Ranks
from pawl.components.records import Sample
from pawl.components.trainers.base import DpShard, Microbatches


class RankGroup:
    """The group of a single rank that holds the whole model. `ShardedRankGroup` extends it to several ranks."""

    rank = 0
    dp_shard = DpShard()
    in_lockstep = False  # Whether all ranks must make every forward and backward pass together.
    keeps_weights_on_host = False
    token_ranks: Sequence[Ranks] = ()  # The groups that divide the tokens between attention layers, outermost first.

    def rounds(self, model: torch.nn.Module, microbatches: Microbatches) -> Iterator[Sequence[Sample]]:
        """Yield the microbatches, and then an empty one for each pass that only other ranks need."""
        return iter(microbatches)

    def complete_gradients(self, parameters: Mapping[str, torch.Tensor]) -> None:
        """Sum the gradients of which each rank has only a part. Call this after the last backward pass."""

    def total(self, values: torch.Tensor) -> torch.Tensor:
        """Sum over the data-parallel shards. The ranks of a shard must all give the same values."""
        return values

    def norm(self, gradients: Sequence[torch.Tensor]) -> float:
        return torch.nn.utils.get_total_norm(gradients).item()

    def saves(self, tensor: torch.Tensor) -> bool:
        """Return whether this rank is the one that writes its shard of `tensor` to a checkpoint."""
        return True
