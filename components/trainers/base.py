"""The trainer protocol."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch

from pawl.components.losses.base import Loss, ModelOutput, Totals
from pawl.components.losses.tally import Tally
from pawl.components.recipe.optimisation import OptimizerSettings
from pawl.components.records import Role, Sample, Sampling
from pawl.components.storage.checkpoints import Writer

ModelRole = Literal["policy", "reference", "critic"]
Microbatches = Sequence[Sequence[Sample]]
FILLER = Sample("filler", 0, np.array([1, 1]), np.array([False, True]))  # For a pass that only other ranks need.


@dataclass(frozen=True)
class LogprobQuery:
    model: ModelRole
    sampling: Sampling
    output: ModelOutput = "logprobs"


@dataclass(frozen=True)
class TrainerSettings:
    optimizers: Mapping[Role, OptimizerSettings]  # For each part of the model. With both, the critic is a value head.
    max_grad_norm: float | None = 1.0
    activation_checkpointing: bool = False

    def with_weight_decays(self, decays: Mapping[Role, float]) -> "TrainerSettings":
        changed = {role: replace(self.optimizers[role], weight_decay=decay) for role, decay in decays.items()}
        return replace(self, optimizers={**self.optimizers, **changed})


@dataclass(frozen=True)
class UpdateResult:
    tally: Tally  # This rank's share.
    grad_norm: float  # Of the whole update, before clipping.
    applied: bool  # False if the gradient was not finite.


@dataclass(frozen=True)
class Share:
    """Samples are dealt out in `count` shares. The ranks of one share work together on the same microbatches."""

    index: int = 0
    count: int = 1
    reports: bool = True  # True on one rank of each share, whose tally is the share's.


class Trainer(Protocol):
    """One rank of a trainer. Every rank makes the same calls in the same order, each with its share's microbatches.

    Shares may differ in their number of microbatches, and may have none.
    """

    @property
    def share(self) -> Share: ...

    @property
    def device(self) -> torch.device: ...

    @property
    def slow_reason(self) -> str | None:
        """Why this model's prefixes cannot be shared, if they cannot."""

    def configure(self, settings: TrainerSettings) -> None:
        """Use these from now on. The optimisers' state stays."""

    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        """A column of the query's output for each sample id, on every rank of the share."""

    def evaluate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        """This rank's share of the loss, with no gradient."""

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, rates: Mapping[Role, float]
    ) -> UpdateResult:
        """One step of the parts that have a rate, on the gradient summed over all microbatches of all ranks."""

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
        """The policy by Hugging Face name, in the computing precision. Only a lone tensor exceeds `max_bytes`.

        All ranks take each bucket together, and the first rank's are whole.
        """

    def snapshot(self) -> Writer:
        """All that `load` needs to go on exactly from now. Another thread may write it while training goes on."""

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        """What all ranks' snapshots wrote into this folder, under any layout."""

    def export(self, folder: Path) -> None:
        """Write the policy in Hugging Face format, with its adapters merged."""

    def export_adapter(self, folder: Path) -> None:
        """Write the adapters alone, in peft's format."""

    def sleep(self) -> None:
        """Leave the device to another worker. Only `weight_buckets`, `snapshot` and `wake` may follow."""

    def wake(self) -> None: ...
