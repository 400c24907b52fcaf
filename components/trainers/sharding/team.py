"""The ranks of a sharded model."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

from pawl.components.models.division import Division, largest, summed
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.shards import count_parts, local
from pawl.components.models.structure import layers_of
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.records import Sample
from pawl.components.trainers.base import Microbatches, Share
from pawl.components.trainers.kernels import FP8_MULTIPLE
from pawl.components.trainers.sharding.mesh import Mesh
from pawl.components.trainers.sharding.plan import Plan
from pawl.components.trainers.sharding.tensor_parallel import divide_tensors
from pawl.components.trainers.team import Team


class ShardedTeam(Team):
    """All the ranks of the default process group."""

    in_lockstep = True

    def __init__(self, settings: TorchSettings, device: torch.device, dtype: torch.dtype) -> None:
        self.rank, self._size, together = dist.get_rank(), dist.get_world_size(), settings.ranks_per_share
        self.share = Share(self.rank // together, self._size // together, self.rank % together == 0)
        self.keeps_weights_on_host = settings.cpu_offload
        self._settings, self._device, self._dtype = settings, device, dtype
        self._mesh = Mesh.of(settings, device)
        self._partial: list[nn.Module] = []

    def shard(self, model: LanguageModel, plan: Plan) -> None:
        """A model on the meta device."""
        settings, mesh, module = self._settings, self._mesh, model.module
        if plan.experts:
            from transformers.distributed.expert_parallel import apply_expert_parallelism

            same_tokens = mesh.alone if settings.sequence_parallel else mesh.tensor
            apply_expert_parallelism(module, mesh.experts, same_tokens, plan.expert_styles, "all_to_all")
        if settings.tensor_parallel > 1:
            self._partial += divide_tensors(module, plan, mesh.tensor, settings.sequence_parallel)
        for name in plan.experts:
            experts = module.get_submodule(name)
            experts.forward = _in_one_type(experts.forward, self._dtype)
            self._fully_shard(experts, mesh.expert_weights, self._dtype)
        for head in filter(None, (model.value_head, getattr(module, "score", None))):
            self._fully_shard(head, mesh.weights, torch.float32)
        for part in (*layers_of(module), model):
            self._fully_shard(part, mesh.weights, self._dtype)

        degree = settings.tensor_parallel
        model.device, model.division = (
            self._device,
            Division(
                context=mesh.context,
                vocabulary=mesh.tensor.get_group() if plan.divides_vocabulary else None,
                first_token=model.vocab_size // degree * mesh.tensor.get_local_rank() * plan.divides_vocabulary,
                multiple=(degree if settings.sequence_parallel else 1) * (FP8_MULTIPLE if settings.fp8 else 1),
                lockstep=dist.group.WORLD,
            ),
        )

    def sharded(self, whole: Tensor) -> Tensor:
        """Its rows divided over the ranks, as a weight's are."""
        mesh = self._mesh.weights
        return distribute_tensor(whole, mesh, [*[Replicate()] * (mesh.ndim - 1), Shard(0)])

    def rounds(self, model: Any, microbatches: Microbatches) -> Iterator[Sequence[Sample]]:
        count = int(largest(torch.tensor(len(microbatches), device=self._device), dist.group.WORLD))
        for index in range(count):
            model.set_requires_all_reduce(index == count - 1)  # Between the copies of the model, once is enough.
            yield microbatches[index] if index < len(microbatches) else []
        self.settle(model)

    def settle(self, model: Any) -> None:
        """After a pass with no gradient, FSDP2 leaves the weights outside the layers gathered."""
        model.reshard()

    def complete_gradients(self, parameters: Mapping[str, Tensor]) -> None:
        incomplete = {id(x) for part in self._partial for x in part.parameters(recurse=False)}
        parts = [local(x.grad) for x in parameters.values() if id(x) in incomplete and x.grad is not None]
        if parts:
            flat = summed(torch.cat([part.flatten() for part in parts]).to(self._device), self._mesh.tensor.get_group())
            for part, total in zip(parts, flat.split([part.numel() for part in parts]), strict=True):
                part.copy_(total.view_as(part))

    def norm(self, gradients: Sequence[Tensor]) -> float:
        # Every part is held by equally many ranks.
        squares = [torch.linalg.vector_norm(local(x)).double() ** 2 * (count_parts(x) / self._size) for x in gradients]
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


def _axis_to_shard(ranks: int, weight: Tensor) -> Shard:
    """FSDP2 pads the first axis, which would multiply the memory of experts that are fewer than the ranks."""
    count, *_, features = local(weight).shape if weight.ndim == 3 else (0, 0)
    return Shard(2 if count % ranks and features % ranks == 0 else 0)


def _in_one_type(experts: Callable[..., Tensor], dtype: torch.dtype) -> Callable[..., Tensor]:
    """CUDA's autocast widens sums, so a rank that got no tokens would send another type than the rest."""

    def forward(hidden: Tensor, *routing: Tensor) -> Tensor:
        with torch.autocast(hidden.device.type, enabled=False):
            return experts(hidden.to(dtype), *routing).to(hidden.dtype)

    return forward
