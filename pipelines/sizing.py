"""What each pool of a recipe needs of a device."""

from collections.abc import Mapping
from typing import Any, Literal

from pawl.components.dry_build import dry_build
from pawl.components.models.files import ModelFiles
from pawl.components.recipe.schema import Recipe
from pawl.components.records import Role
from pawl.infra.placement import Placement

_POOLS = {"policy": "trainer", "critic": "critic"}


def describe_layout(
    recipe: Recipe,
    learners: Mapping[Role, ModelFiles],
    teachers: Mapping[int, ModelFiles],
    placement: Placement,
    longest: int,
) -> dict[str, dict[str, Any]]:
    """By pool. `longest` is the most tokens that a sample can have."""
    import torch

    from pawl.components.backends import policy_kind
    from pawl.components.memory_estimate import Device, engine_memory, head_bytes, teacher_memory, trainer_memory
    from pawl.components.models.hardware import choose_dtype

    def device_for(precision: Literal["auto", "float32", "bfloat16"]) -> Device:
        precision = "bfloat16" if placement.on_gpu and precision == "auto" else precision
        return Device("cuda" if placement.on_gpu else "cpu", choose_dtype(precision, torch.device("cpu")).itemsize)

    device, of_teachers, heads = device_for(recipe.model.precision), {}, 0
    for index, files in teachers.items():
        settings, ranks = recipe.teachers[index], len(placement.teachers[index])
        teacher = policy_kind(files).blank(files.local_folder(), settings.trust_remote_code)
        own = device_for(settings.precision or recipe.model.precision)
        of_teachers[f"teacher{index}"] = _pool(
            ranks, teacher_memory(recipe, teacher, ranks if settings.shard else 1, own, longest)
        )
        heads += head_bytes(teacher, own) * (recipe.algorithm.type == "xtoken")
    backend, pools = recipe.train.backend, {}
    models = {role: dry_build(recipe, files, role) for role, files in learners.items()}
    for role, model in models.items():
        ranks = len(placement.critics if role == "critic" else placement.trainers)
        degrees = {"data_parallel": ranks // backend.ranks_per_share} | backend.degrees
        memory = trainer_memory(recipe, model, role, ranks, device, longest) | (
            {"teachers' last layers": heads} if heads else {}
        )
        pools[_POOLS[role]] = _pool(ranks, memory) | {"degrees": degrees}
    if recipe.on_policy:
        devices = len(placement.engines) * recipe.rollout.engine.tensor_parallel or len(placement.trainers)
        pools["engine"] = _pool(devices, engine_memory(recipe, models["policy"], device, longest))
    return pools | of_teachers


def _pool(devices: int, memory: Mapping[str, float]) -> dict[str, Any]:
    parts = {name: round(size) for name, size in memory.items()}
    return {"devices": devices, "bytes_per_device": sum(parts.values()), "parts": parts}
