"""The fraction of each GPU's memory that an external engine is given. docs/sampling.md explains the method."""

import math
from collections import Counter
from dataclasses import dataclass

import torch

from pawl.components.config.engine import EngineSettings
from pawl.components.config.schema import Recipe
from pawl.components.engines import external_engines
from pawl.components.engines.external.weights import CheckpointFormat
from pawl.components.errors import InputError
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.structure import cache_bytes_per_token

# Both are fractions of a GPU. The first is for all processes' CUDA contexts and their ranks' communicators.
_KEPT_FREE, _ACTIVATIONS = 0.1, 0.1
_MIN_FRACTION = 0.5  # Beside a trainer, this covers what is not counted, such as a draft model or recurrent states.
_COMMUNICATOR_BYTES = 1 << 30
_ENGINE_BUCKETS, _TRAINER_BUCKETS = 3, 2  # Copies of a bucket: received, staged and read; gathered and packed.


@dataclass(frozen=True, kw_only=True)
class ReplicaNeeds:
    """The bytes that a replica needs on its fullest GPU."""

    weights: float
    sequence: float  # The cache of one sequence of the greatest length.
    update: float  # What a weight update holds outside the engine's fraction.
    shares_gpu: bool


def replica_needs(
    recipe: Recipe, model: LanguageModel, width: int, max_length: int, takes_updates: bool
) -> ReplicaNeeds:
    """Estimate a replica's memory. `model` may be on the meta device, and `width` is the dtype's size in bytes."""
    settings, shares_gpu = recipe.rollout.engine, takes_updates and recipe.resources.colocate
    sizes = {name: tensor.numel() * width for name, tensor in model.weights().items()}
    weights, update = sum(sizes.values()), 0
    if takes_updates:
        bucket = max(settings.weight_bucket_mb << 20, *sizes.values())
        modules = Counter[str]()  # A loader holds a module's tensors, undivided, until the last of them has come.
        for name, size in sizes.items():
            modules[name.rpartition(".")[0]] += size
        buckets = _ENGINE_BUCKETS + (_TRAINER_BUCKETS if shares_gpu else 0)
        update = _COMMUNICATOR_BYTES + buckets * bucket + max(modules.values())
        if settings.fp8:
            weights -= CheckpointFormat(model, torch.float32, torch.device("cpu"), settings.fp8).fp8_count * (width - 1)
    cache_width = 1 if takes_updates and settings.fp8 and settings.fp8.kv_cache else width
    return ReplicaNeeds(
        weights=weights / settings.tensor_parallel,
        sequence=max_length * cache_bytes_per_token(model, cache_width, settings.tensor_parallel, keeps_latents=True),
        update=update,
        shares_gpu=shares_gpu,
    )


def gpu_fraction(settings: EngineSettings, needs: ReplicaNeeds, gpu_bytes: int) -> float:
    """Return the value of the engine's memory option, which the user may have set. Refuse a replica that cannot fit."""
    spec = external_engines()[settings.type]
    option, activations = spec.memory_option, _ACTIVATIONS * gpu_bytes
    stated, key = settings.options.get(option), f"rollout.engine.options.{option}"
    if isinstance(stated, int | float):
        room = stated * gpu_bytes
        _require_room(settings, needs, room, gpu_bytes, f"{key} gives it {room / 1e9:.1f} GB", "raise that option")
        return stated
    budget = (1 - _KEPT_FREE) * gpu_bytes - needs.update
    room = max(budget - activations, 0)
    margins = "activations, a weight update and a margin" if needs.update else "activations and a margin"
    found = f"{room / 1e9:.1f} GB are left after {margins}"
    _require_room(settings, needs, room, gpu_bytes, found, f"set {key} to go without the margin")
    if needs.shares_gpu:
        wanted = needs.weights + settings.max_sequences * needs.sequence + activations
        budget = min(budget, max(wanted, _MIN_FRACTION * gpu_bytes))
    if not spec.memory_includes_activations:
        budget -= activations
    return math.floor(round(budget / gpu_bytes * 1000, 6)) / 1000


def _require_room(
    settings: EngineSettings, needs: ReplicaNeeds, room: float, gpu_bytes: int, found: str, remedy: str
) -> None:
    # With such an option, the engine keeps some of its weights on the host.
    is_offloaded = any("offload" in name and value for name, value in settings.options.items())
    if needs.weights + needs.sequence > room and not is_offloaded:
        raise InputError(
            f"at {settings.tensor_parallel}, {settings.type} needs "
            f"{needs.weights / 1e9:.1f} GB of each GPU for weights and {needs.sequence / 1e9:.1f} GB for the cache of "
            f"one sequence, but on a GPU of {gpu_bytes / 1e9:.0f} GB {found}",
            key="rollout.engine.tensor_parallel",
            hint=f"Raise rollout.engine.tensor_parallel, lower model.max_length, or {remedy}.",
        )
