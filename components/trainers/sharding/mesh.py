"""The ranks as one device mesh, in its two views. Consecutive ranks, which share a node, vary in the last axis."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from pawl.components.models.division import Ranks
from pawl.components.recipe.parallelism import TorchSettings


@dataclass(frozen=True)
class Mesh:
    weights: DeviceMesh  # What FSDP2 shards over. It includes the context's ranks, whose gradients also add up.
    tensor: DeviceMesh
    context: Ranks
    expert_weights: DeviceMesh  # What FSDP2 shards each rank's experts over.
    experts: DeviceMesh
    alone: DeviceMesh

    @classmethod
    def of(cls, settings: TorchSettings, device: torch.device) -> "Mesh":
        def view(**sizes: int) -> DeviceMesh:
            return init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))

        copies, tensor, context = settings.replicas, settings.tensor_parallel, settings.context_parallel
        ranks, experts = dist.get_world_size() // copies, settings.expert_parallel
        dense = view(copies=copies, shards=ranks // tensor, tensor=tensor, alone=1)
        sparse = view(copies=copies, shards=ranks // experts, experts=experts) if experts * tensor > 1 else None
        samples = (
            view(shares=copies * ranks // tensor // context, context=context, tensor=tensor) if context > 1 else None
        )
        axes = ("copies", "shards") if copies > 1 else ("shards",)
        return cls(
            weights=dense[axes],
            tensor=dense["tensor"],
            context=samples.get_group("context") if samples else None,
            expert_weights=(sparse or dense)[axes],
            experts=sparse["experts"] if sparse else dense["alone"],
            alone=dense["alone"],
        )
