"""The trainer protocol, and the coordination between the ranks of a torch trainer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, Protocol

import numpy as np
import torch

from pawl.components.config.optimisation import OptimizerSettings
from pawl.components.losses.base import Loss, ModelOutput, Totals
from pawl.components.losses.tally import Tally
from pawl.components.records import Role, Sample, Sampling
from pawl.components.storage.checkpoints import Writer

ModelRole = Literal["policy", "reference", "critic"]
Microbatches = Sequence[Sequence[Sample]]
FILLER = Sample("filler", 0, np.array([1, 1]), np.array([False, True]))  # For a pass that only others need.


@dataclass(frozen=True)
class LogprobQuery:
    model: ModelRole
    sampling: Sampling
    output: ModelOutput = "logprobs"
    of_mismatches: bool = False  # Only an offline algorithm's mismatched samples, which have weight 0, need the column.

    def covers(self, sample: Sample) -> bool:
        """Return whether the model has to run over the sample. Otherwise its column is zeros."""
        return bool(sample.num_trained) and not (self.of_mismatches and sample.weight)

    def hash_fields(self) -> dict[str, object]:
        """Return what the journal hashes. The keys are a stored format, and must survive any rename of the fields."""
        fields: dict[str, object] = {"model": self.model, "sampling": self.sampling, "output": self.output}
        return fields | ({"of_mismatches": self.of_mismatches} if self.of_mismatches else {})


@dataclass(frozen=True)
class TrainerSettings:
    optimizers: Mapping[Role, OptimizerSettings]  # With both roles, the critic is a value head on the policy.
    max_grad_norm: float | None = 1.0
    activation_checkpointing: bool = False
    router_bias_update_rate: float = 0.0  # It acts in updates whose loss has the output `imbalance`.
    seed: int = 0  # The seed of the adapters' dropout, which a worker sets for each update.

    def with_weight_decays(self, decays: Mapping[Role, float]) -> "TrainerSettings":
        changed = {role: replace(self.optimizers[role], weight_decay=decay) for role, decay in decays.items()}
        return replace(self, optimizers={**self.optimizers, **changed})


@dataclass(frozen=True)
class UpdateResult:
    tally: Tally  # The loss and metrics of this rank's data-parallel shard.
    grad_norm: float  # The norm of the whole update's gradient, before clipping.
    applied: bool  # False if the gradient was not finite.


@dataclass(frozen=True)
class DpShard:
    """One of the `count` data-parallel shards of the samples. Its ranks work together on the same microbatches."""

    index: int = 0
    count: int = 1
    reports: bool = True  # True on the one rank of each shard that reports the shard's results.


class Trainer(Protocol):
    """One rank of a trainer. Every rank makes the same calls in the same order, with its shard's microbatches.

    Data-parallel shards may differ in their number of microbatches, and may have none.
    """

    dp_shard: DpShard
    device: torch.device
    slow_reason: str | None  # Why the model's prefixes cannot be shared, or None if they can.
    kernel_notes: list[str]  # A sentence for each tuned kernel that failed its check on this device and is not used.

    def configure(self, settings: TrainerSettings) -> None:
        """Use `settings` from now on. The optimisers keep their state."""

    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        """Return a column of the query's output for each sample id, on every rank of the data-parallel shard."""

    def evaluate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        """Return this data-parallel shard's part of the loss, without computing a gradient."""

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, rates: Mapping[Role, float]
    ) -> UpdateResult:
        """Take one optimiser step for each role in `rates`, on the gradient summed over all microbatches and ranks."""

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, torch.Tensor]]:
        """Yield the policy's weights by Hugging Face name, in the compute precision, in buckets of `max_bytes`.

        With LoRA, only the tensors that learn are yielded, under peft's names.
        Only a lone tensor exceeds that size. All ranks must take each bucket together, and the first rank's are whole.
        """

    def snapshot(self) -> Writer:
        """Return a writer of the state that `load` needs to resume exactly. Another thread may run it meanwhile."""

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        """Load the state that all ranks' snapshots wrote into `folder`, under any parallel layout."""

    def export(self, folder: Path) -> None:
        """Write the policy in Hugging Face format, with its adapters merged."""

    def export_adapter(self, folder: Path) -> None:
        """Write the adapters alone, in peft's format."""

    def sleep(self, keeps_policy: bool = False) -> None:
        """Leave the device to other work. Only `weight_buckets`, `snapshot`, `sleep` and `wake` may follow.

        With `keeps_policy`, the policy's weights are on the device afterwards, for an engine that samples from them.
        """

    def wake(self) -> None: ...
