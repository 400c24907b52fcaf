"""Estimates the device memory that each pool of a recipe needs."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pawl.components.config.schema import Recipe
from pawl.components.engines import engine_spec, external_engines
from pawl.components.errors import InputError
from pawl.components.models.files import ModelFiles, load_config, longest_sample, policy_class
from pawl.components.records import Role
from pawl.components.runs.dry_build import dry_build
from pawl.infra.cluster.placement import Placement

if TYPE_CHECKING:
    import torch

_POOLS = {"policy": "trainer", "critic": "critic"}
_USABLE_FRACTION = 0.85  # The rest of a GPU is for CUDA contexts, fragmentation and the estimate's error.
_USUAL_GPU_BYTES = 85_000_000_000  # What an A100 or H100 that is sold as 80 GB has.


def describe_layout(
    recipe: Recipe,
    learners: Mapping[Role, ModelFiles],
    teachers: Mapping[int, ModelFiles],
    placement: Placement,
    longest: int,
    gpu_bytes: int | None = None,
) -> dict[str, dict[str, Any]]:
    """Describe each pool's devices and memory for samples of up to `longest` tokens. `gpu_bytes` is None if unknown."""
    from pawl.components.runs.memory_estimate import Device, engine_memory, head_bytes, teacher_memory, trainer_memory

    def device_for(precision: str) -> Device:
        return Device("cuda" if placement.on_gpu else "cpu", planned_dtype(precision, placement).itemsize)

    device, of_teachers, heads = device_for(recipe.model.precision), {}, 0
    for index, files in teachers.items():
        settings, ranks = recipe.teachers[index], len(placement.teachers[index])
        teacher = policy_class(files).blank(files.local_folder(), settings.trust_remote_code)
        teacher_device = device_for(settings.precision or recipe.model.precision)
        memory = teacher_memory(recipe, teacher, ranks if settings.shard else 1, teacher_device, longest)
        of_teachers[f"teacher{index}"] = _pool(ranks, memory)
        heads += head_bytes(teacher, teacher_device) if recipe.algorithm.spec.needs_teacher_heads else 0
    backend, pools = recipe.train.backend, {}
    models = {role: dry_build(recipe, files, role) for role, files in learners.items()}
    for role, model in models.items():
        ranks = len(placement.critics if role == "critic" else placement.trainers)
        degrees = {"data_parallel": ranks // backend.ranks_per_dp_shard} | backend.degrees
        memory = trainer_memory(recipe, model, role, ranks, device, longest)
        if heads:
            memory["teachers' last layers"] = heads
        pools[_POOLS[role]] = _pool(ranks, memory) | {"degrees": degrees}
    if recipe.on_policy:
        devices = len(placement.engines) * recipe.rollout.engine.tensor_parallel or len(placement.trainers)
        memory, share = engine_memory(recipe, models["policy"], device, longest), None
        if placement.shares_weights:
            memory.pop("weights", None)
        if engine_spec(recipe).is_external and placement.on_gpu:
            parts, share = _size_external_engine(recipe, learners["policy"], device.width, gpu_bytes)
            memory |= parts
        pools["engine"] = _pool(devices, memory) | ({"share": share} if share else {})
    return pools | of_teachers


def planned_dtype(precision: str, placement: Placement) -> "torch.dtype":
    """Return the compute precision that the workers are expected to choose."""
    import torch

    from pawl.components.core.hardware import choose_dtype

    return choose_dtype("bfloat16" if placement.on_gpu and precision == "auto" else precision, torch.device("cpu"))


def fits_together(layout: Mapping[str, Mapping[str, Any]], gpu_bytes: int) -> bool:
    """Return whether one GPU can hold a worker of every pool at once. An external engine fills its whole fraction."""
    taken = (
        x["share"]["fraction"] * gpu_bytes + x["parts"]["weight update"] if "share" in x else x["bytes_per_device"]
        for x in layout.values()
    )
    return sum(taken) <= _USABLE_FRACTION * gpu_bytes


def _size_external_engine(
    recipe: Recipe, files: ModelFiles, width: int, gpu_bytes: int | None
) -> tuple[dict[str, float], dict[str, Any]]:
    """Return the memory that an external engine needs for weights, and the fraction of a GPU that it will be given."""
    from pawl.components.engines.external.gpu_memory import gpu_fraction, replica_needs

    settings, size = recipe.rollout.engine, gpu_bytes or _USUAL_GPU_BYTES
    model = policy_class(files).blank(files.local_folder(), recipe.model.trust_remote_code)
    max_length = longest_sample(load_config(files, recipe.model), recipe.model)
    needs = replica_needs(recipe, model, width, max_length, takes_updates=True)
    try:
        fraction = gpu_fraction(settings, needs, size)
    except InputError as error:
        if gpu_bytes:
            raise
        raise InputError(str(error), hint="This check assumes that size, and a run goes by its own GPUs.") from None
    share = {"option": external_engines()[settings.type].memory_option, "fraction": fraction, "gpu_bytes": size}
    return {"weights": needs.weights, "weight update": needs.update}, share


def _pool(devices: int, memory: Mapping[str, float]) -> dict[str, Any]:
    parts = {name: round(size) for name, size in memory.items()}
    return {"devices": devices, "bytes_per_device": sum(parts.values()), "parts": parts}
