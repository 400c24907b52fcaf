"""The trainer protocol."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch

from pawl.components.losses.base import Loss, Totals
from pawl.components.losses.tally import Tally
from pawl.components.recipe.schema import TrainSettings
from pawl.components.records import Sample, Sampling
from pawl.components.storage.checkpoints import Writer

ModelRole = Literal["policy", "reference"]
Microbatches = Sequence[Sequence[Sample]]


@dataclass(frozen=True)
class LogprobQuery:
    model: ModelRole
    sampling: Sampling


@dataclass(frozen=True)
class UpdateResult:
    tally: Tally  # This rank's share.
    grad_norm: float  # Of the whole update, before clipping.
    applied: bool  # False if the gradient was not finite.


class Trainer(Protocol):
    """One rank of a trainer. Every rank makes the same calls in the same order, each with its own samples."""

    @property
    def device(self) -> torch.device: ...

    @property
    def slow_reason(self) -> str | None:
        """Why this model's prefixes cannot be shared, if they cannot."""

    def configure(self, settings: TrainSettings) -> None:
        """Use this optimiser's constants and this clipping from now on. The optimiser's state stays."""

    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        """A column of logprobs for each sample id."""

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, lr: float
    ) -> UpdateResult:
        """One optimiser step on the gradient summed over all microbatches of all ranks."""

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
        """The policy by Hugging Face name, in the computing precision. Only a lone tensor exceeds `max_bytes`."""

    def snapshot(self) -> Writer:
        """All that `load` needs to go on exactly from now. Another thread may write it while training goes on."""

    def load(self, folder: Path) -> None: ...

    def export(self, folder: Path) -> None:
        """Write the policy in Hugging Face format."""

    def sleep(self) -> None:
        """Leave the device to another worker. Only `weight_buckets`, `snapshot` and `wake` may follow."""

    def wake(self) -> None: ...
