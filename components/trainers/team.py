"""What a torch trainer must do because of the other ranks. For one that has the whole model, that is nothing."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pawl.components.records import Sample
from pawl.components.trainers.base import Microbatches, Share

if TYPE_CHECKING:
    from pawl.components.models.language_model import LanguageModel


class Team:
    rank = 0
    share = Share()
    in_lockstep = False  # Whether every pass of one rank, forward or backward, needs one of all the others.
    keeps_weights_on_host = False

    def rounds(self, model: "LanguageModel", microbatches: Microbatches) -> Iterator[Sequence[Sample]]:
        """The microbatches, and then an empty one for each pass that only other ranks need."""
        return iter(microbatches)

    def complete_gradients(self, parameters: Mapping[str, Tensor]) -> None:
        """After the last backward pass."""

    def norm(self, gradients: Sequence[Tensor]) -> float:
        return torch.nn.utils.get_total_norm(gradients).item()

    def saves(self, tensor: Tensor) -> bool:
        """Whether this rank is the one that writes its part of the tensor."""
        return True
