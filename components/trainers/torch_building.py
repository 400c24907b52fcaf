"""The construction of one rank of the torch trainer from a recipe and a model's files."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from torch.distributed.fsdp import FSDPModule

from pawl.components.config.model import ModelSettings
from pawl.components.config.parallelism import TorchSettings
from pawl.components.core.hardware import return_freed_memory
from pawl.components.errors import InputError
from pawl.components.images.inputs import ImageInputs
from pawl.components.models.files import ModelFiles
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.layerwise import load_weights
from pawl.components.models.model_source import ModelSource
from pawl.components.models.precision import Unrounded, is_stored_in_bfloat16, round_parameters
from pawl.components.models.trained_parts import choose_trained_parts, fill_quantised, finish_unsharded, open_unsharded
from pawl.components.trainers.base import TrainerSettings
from pawl.components.trainers.kernels import compile_layers, use_fp8, without_fp8
from pawl.components.trainers.optimizer import check_optimizer
from pawl.components.trainers.sharding.plan import Plan, make_plan, require_fast_path
from pawl.components.trainers.sharding.rank_group import ShardedRankGroup
from pawl.components.trainers.torch_trainer import TorchTrainer

if TYPE_CHECKING:
    from pawl.components.models.adapter import Adapter


@dataclass(frozen=True)
class ModelSpec:
    """The class, files and settings from which a model is built."""

    kind: type[LanguageModel]
    files: ModelFiles
    model: ModelSettings
    backend: TorchSettings
    device: torch.device
    dtype: torch.dtype = torch.float32  # The compute precision.
    image_inputs: ImageInputs | None = None

    @property
    def source(self) -> ModelSource:
        return ModelSource(self.kind, self.files, self.model, self.dtype)

    def blank(self) -> LanguageModel:
        return self.source.blank()


def build_torch_trainer(
    model_spec: ModelSpec, settings: TrainerSettings, with_reference: bool, is_sharded: bool
) -> TorchTrainer:
    rank_group = ShardedRankGroup(model_spec.backend, model_spec.device, model_spec.dtype) if is_sharded else None
    for role, optimizer in settings.optimizers.items():
        if rank_group and optimizer.name != "adamw":
            key = "train.optimizer" if role == "policy" else "algorithm.critic.optimizer"
            check_optimizer(optimizer, key, rank_group.sharded(torch.ones(4, 4)))
    model, adapter, unrounded = load_model(model_spec, rank_group, value_head=len(settings.optimizers) > 1)
    # The reference is built in the same way as the policy, so that their divergence starts at 0.
    reference = load_model(model_spec, rank_group, is_frozen=True)[0] if with_reference and adapter is None else None
    return TorchTrainer(model, settings, reference, adapter, rank_group, unrounded)


def prepare(model: LanguageModel, model_spec: ModelSpec) -> tuple[Plan, "Adapter | None"]:
    """Apply the recipe's FP8, adapters and freezing to a stock model. On a blank model, this checks the recipe."""
    if model_spec.backend.fp8:
        use_fp8(model, model_spec.backend, model_spec.device)
    plan = make_plan(model, model_spec.backend)
    if adapter := choose_trained_parts(model, model_spec.source):
        if any(name.startswith(f"{experts}.") for name in adapter.layers for experts in plan.experts):
            if model_spec.backend.expert_parallel > 1:
                key, hint = "train.backend.expert_parallel", "Name the other layers in model.lora.target_modules."
                raise InputError("divided experts cannot have adapters", key=key, hint=hint)
            plan = replace(plan, expert_styles={})
        if adapter.touches_embeddings:
            plan = replace(plan, divides_vocabulary=False)
    return plan, adapter


def load_model(
    model_spec: ModelSpec, rank_group: ShardedRankGroup | None, value_head: bool = False, is_frozen: bool = False
) -> tuple[LanguageModel, "Adapter | None", Unrounded]:
    """Load and prepare a model in the compute precision. Trained sharded weights stay in float32, as the masters."""
    model = model_spec.blank() if rank_group else open_unsharded(model_spec.source, model_spec.device)
    unrounded: Unrounded = {}
    if not (rank_group or is_frozen or model_spec.model.lora):
        unrounded = model.read_unrounded(model_spec.files.local_folder(), model_spec.model.trust_remote_code)
    model.image_inputs = model_spec.image_inputs
    plan, adapter = prepare(model, model_spec)
    if value_head:
        model.add_value_head()
    if is_frozen:
        model.requires_grad_(False)
    if rank_group:
        _shard_and_fill(model, model_spec, rank_group, plan, adapter, is_frozen)
    elif adapter:
        unrounded = finish_unsharded(model, adapter, model_spec.device)
    else:
        unrounded |= round_parameters(model.module, model_spec.dtype)
    model.tune_passes()
    if model_spec.backend.compile:
        compile_layers(model.module)
    return model, adapter, unrounded


def _shard_and_fill(
    model: LanguageModel,
    model_spec: ModelSpec,
    rank_group: ShardedRankGroup,
    plan: Plan,
    adapter: "Adapter | None",
    is_frozen: bool,
) -> None:
    folder, backend = model_spec.files.local_folder(), model_spec.backend
    if (
        is_frozen or adapter or is_stored_in_bfloat16(folder)
    ):  # Otherwise an export needs the frozen weights' other bits.
        round_parameters(model.module, model_spec.dtype, only_frozen=True)
    rank_group.shard(model, plan)
    resting = torch.device("cpu") if backend.cpu_offload else model_spec.device
    if adapter and adapter.quantised:
        fill_quantised(model, model_spec.source, resting)
    else:
        load_weights(model, model_spec.blank().module, folder, resting)
    return_freed_memory()
    if adapter:
        adapter.initialise()
    if adapter and adapter.dropout:  # Consecutive ranks share a layer.
        adapter.dropout.tensor_rank = rank_group.rank % backend.tensor_parallel
        adapter.dropout.token_shards = backend.tensor_parallel if backend.sequence_parallel else 1
    with torch.no_grad(), without_fp8(model):
        model.choose_path()
        # In its first pass FSDP2 notes which weights are frozen, so that must not be one without the adapters.
        model(lambda: model.features([np.ones(1, dtype=np.int64)]))
    cast(FSDPModule, model).reshard()  # The pass has left the weights outside the layers gathered.
    require_fast_path(model, backend)
