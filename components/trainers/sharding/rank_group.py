"""The device meshes and the rank group of a model that FSDP2 shards."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from pawl.components.config.parallelism import TorchSettings
from pawl.components.kernels.parallel_groups import ModelParallelGroups, largest, summed
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.precision import float32_parameters
from pawl.components.models.routers import find_routers, has_known_routers
from pawl.components.models.shards import count_shards, local
from pawl.components.models.structure import layers_of
from pawl.components.records import Sample
from pawl.components.trainers.base import DpShard, Microbatches
from pawl.components.trainers.kernels import FP8_MULTIPLE
from pawl.components.trainers.rank_group import RankGroup
from pawl.components.trainers.sharding.plan import Plan
from pawl.components.trainers.sharding.tensor_parallel import divide_tensors


class _Meshes:
    """The device meshes of a layout. Consecutive ranks, which share a node, vary along the last axis."""

    def __init__(self, settings: TorchSettings, device: torch.device) -> None:
        def view(**sizes: int) -> DeviceMesh:
            return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        copies, tensor, context = settings.replicas, settings.tensor_parallel, settings.context_parallel
        ranks, experts = dist.get_world_size() // copies, settings.expert_parallel
        dense = view(copies=copies, shards=ranks // tensor, tensor=tensor, alone=1)
        sparse = view(copies=copies, shards=ranks // experts, experts=experts) if experts * tensor > 1 else None
        dp_shards = copies * ranks // tensor // context
        samples = view(dp_shards=dp_shards, context=context, tensor=tensor) if context > 1 else None
        axes = ("copies", "shards") if copies > 1 else ("shards",)
        # FSDP2 shards over `weights`. That includes the context-parallel ranks, whose gradients add up too.
        self.weights, self.tensor = dense[axes], dense["tensor"]
        self.context = samples.get_group("context") if samples else None
        self.expert_weights = (sparse or dense)[axes]  # What FSDP2 shards each rank's experts over.
        self.experts = sparse["experts"] if sparse else dense["alone"]
        self.alone = dense["alone"]  # A mesh of this rank only.


class ShardedRankGroup(RankGroup):
    """A group of all the ranks in the default process group."""

    in_lockstep = True

    def __init__(self, settings: TorchSettings, device: torch.device, dtype: torch.dtype) -> None:
        self.rank, self._size, together = dist.get_rank(), dist.get_world_size(), settings.ranks_per_dp_shard
        self.dp_shard = DpShard(self.rank // together, self._size // together, self.rank % together == 0)
        self.keeps_weights_on_host = settings.cpu_offload
        self._settings, self._device, self._dtype = settings, device, dtype
        self._mesh = _Meshes(settings, device)
        self.token_ranks = self._mesh.context, self._mesh.tensor.get_group() if settings.sequence_parallel else None
        self._partial: list[nn.Module] = []

    def shard(self, model: LanguageModel, plan: Plan) -> None:
        """Apply expert parallelism, tensor parallelism and then FSDP2 to a model that is on the meta device."""
        settings, mesh, module = self._settings, self._mesh, model.module
        if plan.experts:
            from transformers.distributed.expert_parallel import apply_expert_parallelism

            same_tokens = mesh.alone if settings.sequence_parallel else mesh.tensor
            apply_expert_parallelism(module, mesh.experts, same_tokens, plan.expert_styles, "all_to_all")
        if settings.tensor_parallel > 1:
            self._partial += divide_tensors(module, plan, mesh.tensor, settings.sequence_parallel)
        for name in plan.experts:
            self._fully_shard(module.get_submodule(name), mesh.expert_weights, self._dtype)
        for head in filter(None, (model.value_head, getattr(module, "score", None))):
            self._fully_shard(head, mesh.weights, torch.float32)
        for router in _float32_routers(module) if self._dtype != torch.float32 else ():
            self._fully_shard(router, mesh.weights, torch.float32)
        for part in (*layers_of(module), model):
            self._fully_shard(part, mesh.weights, self._dtype)

        degree, model.dtype, model.device = settings.tensor_parallel, self._dtype, self._device
        model.parallel_groups = ModelParallelGroups(
            context=mesh.context,
            vocabulary=mesh.tensor.get_group() if plan.divides_vocabulary else None,
            first_token=model.vocab_size // degree * mesh.tensor.get_local_rank() if plan.divides_vocabulary else 0,
            multiple=(degree if settings.sequence_parallel else 1) * (FP8_MULTIPLE if settings.fp8 else 1),
            lockstep=dist.group.WORLD,
        )

    def sharded(self, whole: Tensor) -> Tensor:
        """Shard the rows of `whole` over the ranks, in the same way as a weight's."""
        mesh = self._mesh.weights
        return distribute_tensor(whole, mesh, [*[Replicate()] * (mesh.ndim - 1), Shard(0)])

    def rounds(self, model: Any, microbatches: Microbatches) -> Iterator[Sequence[Sample]]:
        count = int(largest(torch.tensor(len(microbatches), device=self._device), dist.group.WORLD))
        for index in range(count):
            model.set_requires_all_reduce(index == count - 1)  # The replicas need to reduce only once.
            yield microbatches[index] if index < len(microbatches) else []
        model.reshard()  # After a pass with no gradient, FSDP2 leaves the weights outside the layers gathered.

    def complete_gradients(self, parameters: Mapping[str, Tensor]) -> None:
        incomplete = {id(x) for part in self._partial for x in part.parameters(recurse=False)}
        parts = [local(x.grad) for x in parameters.values() if id(x) in incomplete and x.grad is not None]
        if parts:
            flat = summed(torch.cat([part.flatten() for part in parts]).to(self._device), self._mesh.tensor.get_group())
            for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                part.copy_(total.view_as(part))

    def total(self, values: Tensor) -> Tensor:
        return summed(values * self.dp_shard.reports, dist.group.WORLD)

    def norm(self, gradients: Sequence[Tensor]) -> float:
        # Equally many ranks hold each shard of a tensor, so this weighting counts every shard once.
        squares = [torch.linalg.vector_norm(local(x)).double() ** 2 * (count_shards(x) / self._size) for x in gradients]
        return math.sqrt(summed(torch.stack(squares).sum().to(self._device), dist.group.WORLD).item())

    def saves(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, DTensor):
            return self.rank == 0
        mesh = tensor.device_mesh
        copies = [mesh.get_local_rank(axis) for axis, cut in enumerate(tensor.placements) if cut.is_replicate()]
        return not any(copies) and (mesh.size() == self._size or self._mesh.tensor.get_local_rank() == 0)

    def _fully_shard(self, part: nn.Module, mesh: Any, dtype: torch.dtype) -> None:
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(self._device.type == "cuda") if self._settings.cpu_offload else OffloadPolicy()
        axis = partial(_axis_to_shard, mesh.size(-1))
        sharded = fully_shard(part, mesh=mesh, shard_placement_fn=axis, mp_policy=precision, offload_policy=offload)
        # Losses are normalised over the whole update, so gradients add up and are not averaged.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)


def _float32_routers(module: Any) -> list[nn.Module]:
    """Return the routers that compute in float32 in a single process and in the engines, as DeepSeek's do."""
    wide, routers = float32_parameters(module), find_routers(module) if has_known_routers(module) else []
    return [router.module for router in routers if wide.issuperset(router.module.parameters())]


def _axis_to_shard(ranks: int, weight: Tensor) -> Shard:
    """Choose FSDP2's axis. It pads the first, which would multiply the memory of experts fewer than the ranks."""
    count, *_, features = local(weight).shape if weight.ndim == 3 else (0, 0)
    return Shard(2 if count % ranks and features % ranks == 0 else 0)
