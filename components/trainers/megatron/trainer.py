"""The Megatron Core trainer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from pawl.components.losses.base import Loss, LossBatch, Totals, reader_for
from pawl.components.losses.tally import Tally
from pawl.components.models.hardware import release_cached_memory
from pawl.components.models.token_outputs import Outputs
from pawl.components.recipe.megatron import MegatronSettings
from pawl.components.records import Role, Sample, Sampling
from pawl.components.storage.checkpoints import Writer
from pawl.components.trainers.base import LogprobQuery, Microbatches, Share, TrainerSettings, UpdateResult
from pawl.components.trainers.megatron import checkpoint
from pawl.components.trainers.megatron.loading import LoadedStage
from pawl.components.trainers.megatron.optimizer import ShardedAdam
from pawl.components.trainers.megatron.original import VALUE_HEAD, Original
from pawl.components.trainers.megatron.passes import Learning, finish_gathering, run_pass
from pawl.components.trainers.megatron.shelf import Shelf
from pawl.components.trainers.megatron.stage import Stage
from pawl.components.trainers.megatron.weights import WholeWeights
from pawl.components.trainers.snapshot import Snapshot, StoredSnapshot, in_buckets


class MegatronTrainer:
    """With adapters, the reference is the policy without them."""

    slow_reason = None

    def __init__(
        self,
        original: Original,
        policy: LoadedStage,
        reference: Stage | None,
        settings: TrainerSettings,
        backend: MegatronSettings,
    ) -> None:
        self._stage, self._lora, self._reference = policy.stage, policy.lora, reference
        self.device = self._stage.device
        shares, is_first = parallel_state.get_data_parallel_group(), parallel_state.is_pipeline_first_stage()
        reports = is_first and parallel_state.get_tensor_and_context_parallel_rank() == 0
        self.share = Share(shares.rank(), shares.size(), reports)
        wrapping = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=backend.overlap,
            overlap_param_gather=backend.overlap,
            bucket_size=backend.bucket_size,
        )
        self._model: Any = DistributedDataParallel(self._stage.config, wrapping, self._stage)
        self._stage.config.no_sync_func = self._model.no_sync
        self._names: checkpoint.Names = dict.fromkeys(settings.optimizers, original.trained)
        if len(self._names) > 1:
            self._names = {"policy": original.trained, "critic": [VALUE_HEAD]}
        self._optimizer = ShardedAdam(self._model, policy.placements, list(self._names), self.device)
        self._optimizer.set_weights(original.read)
        self._shelf, self._snapshot = Shelf(), Snapshot()
        frozen = (x for x in policy.placements if not (x.parameter.requires_grad or x.is_copy or x.replica))
        pieces = [*self._optimizer.master_pieces(), *(piece for x in frozen for piece in x.pieces(x.parameter))]
        self._weights = WholeWeights(original, pieces, self._shelf, self.device)
        self.configure(settings)

    def configure(self, settings: TrainerSettings) -> None:
        self._settings = settings
        self._optimizer.configure(settings.optimizers)

    def logprobs(self, microbatches: Microbatches, query: LogprobQuery) -> dict[str, np.ndarray]:
        def spread(outputs: Outputs, samples: Sequence[Sample]) -> tuple[None, dict[str, np.ndarray]]:
            parts = outputs[query.output].cpu().split([sample.num_trained for sample in samples])
            return None, {sample.id: sample.spread(x.numpy()) for sample, x in zip(samples, parts, strict=True)}

        is_reference = query.model == "reference"
        model = self._reference if is_reference and self._reference else self._model
        with self._lora.disabled() if is_reference and self._lora else nullcontext():
            columns = run_pass(model, microbatches, query.sampling, [query.output], spread)
        return {id: column for some in columns for id, column in some.items()}

    def evaluate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        return self._run(microbatches, loss, totals, sampling, "nothing")

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, rates: Mapping[Role, float]
    ) -> UpdateResult:
        body_learns = len(self._names) == 1 or "policy" in rates
        self._model.zero_grad_buffer()
        tally = self._run(microbatches, loss, totals, sampling, "everything" if body_learns else "value_head")
        if self._model.ddp_config.overlap_grad_reduce and not body_learns:  # No backward pass has set it off.
            self._model.start_grad_sync()
        finalize_model_grads([self._model])
        if self._lora:
            self._lora.complete_gradients()
        norm = self._optimizer.take_gradient(rates)
        if is_finite := bool(norm.isfinite()):
            self._snapshot.detach()
            self._optimizer.step(rates, norm, self._settings.max_grad_norm)
        return UpdateResult(tally, norm.item(), is_finite)

    def current_stage(self) -> Stage:
        """The policy's, with the last update's weights. All ranks call this together, and may then run it apart."""
        finish_gathering(self._model)
        return self._stage

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, Tensor]]:
        return in_buckets(self._weights.stream(self._stage.config.params_dtype), max_bytes)

    def snapshot(self) -> Writer:
        self._snapshot.detach()
        pieces = list(checkpoint.own_pieces(self._optimizer, self._shelf))
        if dist.get_rank() == 0:
            pieces += checkpoint.common_pieces(self._optimizer, self._names, self._settings.optimizers)
        self._snapshot = Snapshot(pieces, dist.get_rank())
        return self._snapshot.write

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        self._snapshot.detach()
        stored = StoredSnapshot(folder)
        if with_optimizer:
            checkpoint.load_moments(stored, self._optimizer, self._names)
        checkpoint.load_weights(stored, self._optimizer)

    def export(self, folder: Path) -> None:
        self._weights.export(folder)

    def export_adapter(self, folder: Path) -> None:
        self._weights.export_adapter(folder)

    def sleep(self) -> None:
        self._snapshot.detach()
        self._shelf.put((x.grad_data for x in self._model.buffers + self._model.expert_parallel_buffers), keep=False)
        for stage in filter(None, (self._stage, self._reference)):
            self._shelf.put(stage.parameters())
        self._shelf.put(self._optimizer.tensors())
        release_cached_memory(self.device)

    def wake(self) -> None:
        self._shelf.restore()

    def _run(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, learning: Learning
    ) -> Tally:
        def finish(outputs: Outputs, samples: Sequence[Sample]) -> tuple[Tensor, Tally]:
            output = loss(outputs, LossBatch.of(samples, self.device), totals)
            return output.loss, Tally.of(output)

        recomputes = learning == "everything" and self._settings.activation_checkpointing
        self._stage.config.recompute_granularity, tally = "full" if recomputes else None, Tally()
        reader = partial(reader_for, loss, device=self.device)
        for part in run_pass(self._model, microbatches, sampling, loss.outputs, finish, learning, reader):
            tally.add(part)
        self._stage.config.recompute_granularity = None
        return tally
