"""What each pool of a recipe needs of a device."""

from collections.abc import Mapping
from typing import Any

from pawl.components.dry_build import dry_build
from pawl.components.models.files import ModelFiles
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Role
from pawl.infra.placement import Placement

_POOLS = {"policy": "trainer", "critic": "critic"}


def describe_layout(
    recipe: Recipe, learners: Mapping[Role, ModelFiles], placement: Placement, longest: int
) -> dict[str, dict[str, Any]]:
    """By pool. `longest` is the most tokens that a sample can have."""
    import torch

    from pawl.components.memory_estimate import Device, engine_memory, trainer_memory
    from pawl.components.models.hardware import choose_dtype

    precision = "bfloat16" if placement.on_gpu and recipe.model.precision == "auto" else recipe.model.precision
    device = Device("cuda" if placement.on_gpu else "cpu", choose_dtype(precision, torch.device("cpu")).itemsize)
    backend, pools = recipe.train.backend, {}
    models = {role: dry_build(recipe, files, role) for role, files in learners.items()}
    for role, model in models.items():
        ranks = len(placement.critics if role == "critic" else placement.trainers)
        degrees = {"data_parallel": ranks // backend.ranks_per_share} | backend.degrees
        memory = trainer_memory(recipe, model, role, ranks, device, longest)
        pools[_POOLS[role]] = _pool(ranks, memory) | {"degrees": degrees}
    if recipe.on_policy:
        devices = len(placement.engines) * recipe.rollout.engine.tensor_parallel or len(placement.trainers)
        pools["engine"] = _pool(devices, engine_memory(recipe, models["policy"], device, longest))
    return pools


def _pool(devices: int, memory: Mapping[str, float]) -> dict[str, Any]:
    parts = {name: round(size) for name, size in memory.items()}
    return {"devices": devices, "bytes_per_device": sum(parts.values()), "parts": parts}
