"""The Megatron Core trainer."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from torch import Tensor

from pawl.components.config.parallelism import MegatronSettings
from pawl.components.core.hardware import release_cached_memory
from pawl.components.losses.base import Loss, LossBatch, Totals, reader_for
from pawl.components.losses.tally import DeviceTally, Tally
from pawl.components.models.named_weights import in_buckets
from pawl.components.models.offload import CpuOffloader
from pawl.components.models.token_outputs import Outputs
from pawl.components.records import Role, Sample, Sampling
from pawl.components.storage.checkpoints import Writer
from pawl.components.trainers.base import DpShard, LogprobQuery, Microbatches, TrainerSettings, UpdateResult
from pawl.components.trainers.megatron.layers import megatron_config
from pawl.components.trainers.megatron.lora import Lora
from pawl.components.trainers.megatron.optimizer import Names, ShardedAdam
from pawl.components.trainers.megatron.passes import Learning, finish_gathering, from_last_stage, run_pass
from pawl.components.trainers.megatron.placement import ParameterPlacement
from pawl.components.trainers.megatron.routing import RoutedPass, split_off_balancing
from pawl.components.trainers.megatron.stage import Stage
from pawl.components.trainers.megatron.weights import VALUE_HEAD, Original, WholeWeights
from pawl.components.trainers.model_writer import write_model
from pawl.components.trainers.routed_rows import as_given_to
from pawl.components.trainers.snapshot import WEIGHTS, Snapshot, StoredSnapshot
from pawl.components.trainers.torch_building import ModelSpec


class MegatronTrainer:
    """One rank of the Megatron back end. With new adapters, the reference is the policy with them disabled."""

    slow_reason: str | None = None

    def __init__(
        self, model_spec: ModelSpec, backend: MegatronSettings, settings: TrainerSettings, with_reference: bool
    ) -> None:
        original = self._original = Original(model_spec)
        has_both_roles, lora = len(settings.optimizers) > 1, model_spec.model.lora
        needs_copy = with_reference and (lora is None or lora.adapter is not None)
        self._stage, placements, self._lora = _load_stage(original, model_spec, backend, value_head=has_both_roles)
        self._reference = _load_stage(original, model_spec, backend, frozen=True)[0] if needs_copy else None
        self.device, self.kernel_notes = self._stage.device, self._stage.kernels.notes
        dp_group, is_first = parallel_state.get_data_parallel_group(), parallel_state.is_pipeline_first_stage()
        reports = is_first and parallel_state.get_tensor_and_context_parallel_rank() == 0
        self.dp_shard = DpShard(dp_group.rank(), dp_group.size(), reports)
        wrapping = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=backend.overlap,
            overlap_param_gather=backend.overlap,
            bucket_size=backend.bucket_size,
        )
        self._model: Any = DistributedDataParallel(self._stage.config, wrapping, self._stage)
        self._stage.config.no_sync_func = self._model.no_sync
        self._names: Names = dict.fromkeys(settings.optimizers, original.trained)
        if has_both_roles:  # The critic is then only the value head.
            self._names = {"policy": original.trained, "critic": [VALUE_HEAD]}
        self._optimizer = ShardedAdam(self._model, placements, self._names, self.device)
        self._optimizer.set_weights(original.read)
        original.files.close()
        biases = {router.bias for router in self._stage.routers.values()}
        self._router_biases = [x for x in placements if x.parameter in biases]
        self._offloader, self._snapshot = CpuOffloader(self.device), Snapshot()
        frozen = (x for x in placements if not (x.parameter.requires_grad or x.is_copy or x.replica))
        shards = [*self._optimizer.master_shards(), *(shard for x in frozen for shard in x.shards(x.parameter))]
        self._weights = WholeWeights(original, shards, self.device)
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
            given = as_given_to(query.model, self._names, microbatches)
            columns = run_pass(model, given, query.sampling, [query.output], spread)
        return {id: column for some in from_last_stage(self._stage, columns) for id, column in some.items()}

    def evaluate(self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling) -> Tally:
        return self._run(microbatches, loss, totals, sampling, "nothing")[0]

    def update(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, rates: Mapping[Role, float]
    ) -> UpdateResult:
        body_learns = len(self._names) == 1 or "policy" in rates
        self._model.zero_grad_buffer()
        tally, routed = self._run(microbatches, loss, totals, sampling, "everything" if body_learns else "value_head")
        if self._model.ddp_config.overlap_grad_reduce and not body_learns:  # No backward pass has started the sync.
            self._model.start_grad_sync()
        finalize_model_grads([self._model])
        norm = self._optimizer.take_gradient(rates)
        if is_finite := bool(norm.isfinite()):
            self._snapshot.detach()
            self._optimizer.step(rates, norm, self._settings.max_grad_norm)
            if self._settings.router_bias_update_rate:
                routed.move_biases(self._settings.router_bias_update_rate)
        return UpdateResult(tally, norm.item(), is_finite)

    def current_stage(self) -> Stage:
        """Return the policy's stage with the latest weights. All ranks call this together, and may then run apart."""
        finish_gathering(self._model)
        return self._stage

    def weight_buckets(self, max_bytes: int) -> Iterator[dict[str, Tensor]]:
        return in_buckets(self._weights.stream(self._stage.config.params_dtype), max_bytes)

    def snapshot(self) -> Writer:
        self._snapshot.detach()
        shards = list(self._optimizer.state_shards())
        for bias in self._router_biases if self._settings.router_bias_update_rate else ():
            if not (bias.is_copy or bias.replica):
                shards += [replace(x, name=f"{WEIGHTS}/{x.name}") for x in bias.shards(bias.parameter)]
        self._snapshot = Snapshot(shards, dist.get_rank())
        return self._snapshot.write

    def load(self, folder: Path, with_optimizer: bool = True) -> None:
        self._snapshot.detach()
        self._optimizer.load(stored := StoredSnapshot(folder), with_optimizer)
        for bias in self._router_biases:
            if (name := f"{WEIGHTS}/{bias.blocks[0].name}") in stored.shapes:
                bias.parameter.copy_(stored.read(name))

    def export(self, folder: Path) -> None:
        model, adapter = self._original.model, self._original.adapter
        if adapter is None:
            tensors = self._weights.stream(torch.float32, frozen_from_files=True)
            write_model(folder, model.module, model.weights(), tensors, dist.get_rank() == 0)
        elif trained := self._adapters_on_first_rank():
            from pawl.components.trainers.adapter_export import export_merged  # It imports peft, which is slow.

            export_merged(adapter, trained, folder, self.device)

    def export_adapter(self, folder: Path) -> None:
        assert self._original.adapter is not None
        if trained := self._adapters_on_first_rank():
            self._original.adapter.save(folder, trained)

    def sleep(self, keeps_policy: bool = False) -> None:
        if keeps_policy:  # Megatron's buffers hold weights, masters and gradients together.
            self.wake()
            return
        self._snapshot.detach()
        self._offloader.discard(x.grad_data for x in self._model.buffers + self._model.expert_parallel_buffers)
        self._offloader.offload(self._reference.parameters() if self._reference else (), are_frozen=True)
        self._offloader.offload([*self._stage.parameters(), *self._optimizer.tensors()])
        release_cached_memory(self.device)

    def wake(self) -> None:
        self._offloader.restore()

    def _run(
        self, microbatches: Microbatches, loss: Loss, totals: Totals, sampling: Sampling, learning: Learning
    ) -> tuple[Tally, RoutedPass]:
        def finish(outputs: Outputs, samples: Sequence[Sample]) -> tuple[Tensor, None]:
            output = loss(outputs, LossBatch.of(samples, self.device), totals)
            tally.add(output)
            return output.loss, None

        (loss, balancing), microbatches = split_off_balancing(loss), as_given_to("policy", self._names, microbatches)
        recomputes = learning == "everything" and self._settings.activation_checkpointing
        self._stage.config.recompute_granularity, tally = "full" if recomputes else None, DeviceTally()
        reader, routed = partial(reader_for, loss, device=self.device), RoutedPass(self._stage, balancing, totals)
        run_pass(self._model, microbatches, sampling, loss.outputs, finish, learning, reader, routed)
        self._stage.config.recompute_granularity = None
        for output in routed.loss_outputs():
            tally.add(output)
        return from_last_stage(self._stage, tally.read()), routed

    def _adapters_on_first_rank(self) -> dict[str, Tensor]:
        return {name: x.cpu() for name, x in self._weights.stream(torch.float32) if dist.get_rank() == 0}


def _load_stage(
    original: Original, model_spec: ModelSpec, backend: MegatronSettings, value_head: bool = False, frozen: bool = False
) -> tuple[Stage, list[ParameterPlacement], Lora | None]:
    """Build the stage and load its frozen weights. The optimiser loads the trained ones, which it needs in float32."""
    config = megatron_config(original.stock.get_decoder(), backend, model_spec.dtype)
    stage = Stage(original.stock, config, model_spec.device, original.trained_as, value_head)
    lora = Lora(stage, original.targets) if original.targets else None
    placements = stage.placements + (lora.placements if lora else [])
    for placement in placements:
        name = placement.blocks[0].name
        placement.parameter.detach().zero_()  # Nothing else fills the rows that pad the vocabulary.
        if frozen or not (name in original.trained or name == VALUE_HEAD):
            placement.fill(placement.parameter.requires_grad_(False), original.read)
    return stage, placements, lora
