"""From a recipe and a model's files to one rank of the torch trainer."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np
import torch

from pawl.components.errors import InputError
from pawl.components.images.sight import Sight
from pawl.components.models.files import ModelFiles
from pawl.components.models.hardware import return_freed_memory
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.layerwise import load_weights
from pawl.components.models.structure import routers_of
from pawl.components.models.vision_model import VisionLanguageModel
from pawl.components.recipe.parallelism import TorchSettings
from pawl.components.recipe.schema import ModelSettings
from pawl.components.trainers.base import TrainerSettings
from pawl.components.trainers.kernels import compile_layers, use_fp8, without_fp8
from pawl.components.trainers.optimizer import check_optimizer
from pawl.components.trainers.sharding.plan import Plan, make_plan, require_fast_path
from pawl.components.trainers.sharding.team import ShardedTeam
from pawl.components.trainers.torch_trainer import TorchTrainer

if TYPE_CHECKING:
    from pawl.components.models.adapter import Adapter


@dataclass(frozen=True)
class Blueprint:
    kind: type[LanguageModel]
    files: ModelFiles
    model: ModelSettings
    backend: TorchSettings
    device: torch.device
    sight: Sight | None = None

    def blank(self) -> LanguageModel:
        return self.kind.blank(self.files.local_folder(), self.model.trust_remote_code)


def build_torch_trainer(
    blueprint: Blueprint, settings: TrainerSettings, dtype: torch.dtype, with_reference: bool, is_sharded: bool
) -> TorchTrainer:
    team, reference = ShardedTeam(blueprint.backend, blueprint.device, dtype) if is_sharded else None, None
    for role, optimizer in settings.optimizers.items():
        if team and optimizer.name != "adamw":
            key = "train.optimizer" if role == "policy" else "algorithm.critic.optimizer"
            check_optimizer(optimizer, key, team.sharded(torch.ones(4, 4)))
    model, adapter = load_model(blueprint, team, value_head=len(settings.optimizers) > 1)
    if with_reference and adapter is None:  # Built the same way, so that the divergence starts at 0.
        reference, _ = load_model(blueprint, team)
        reference.requires_grad_(False)
    return TorchTrainer(model, settings, dtype, reference, adapter, team)


def prepare(model: LanguageModel, blueprint: Blueprint) -> tuple[Plan, "Adapter | None"]:
    """Change a stock model as the recipe asks. On a blank one, this is the check that the recipe can be met."""
    if blueprint.backend.fp8:
        use_fp8(model, blueprint.backend, blueprint.device)
    plan, routers, adapter = make_plan(model, blueprint.backend), routers_of(model.module), None
    if blueprint.model.freeze_router and not routers:
        raise InputError(f"model.freeze_router: {blueprint.files.name} is not a mixture of experts with routers")
    frozen = _frozen_modules(model, blueprint.model)
    if lora := blueprint.model.lora:
        from pawl.components.models.adapter import Adapter

        adapter = Adapter(
            model.module, replace(lora, exclude_modules=(*lora.exclude_modules, *frozen)), blueprint.files
        )
        if any(name.startswith(f"{experts}.") for name in adapter.layers for experts in plan.experts):
            if blueprint.backend.expert_parallel > 1:
                raise InputError(
                    "train.backend.expert_parallel: divided experts cannot have adapters. "
                    "Name the other layers in model.lora.target_modules."
                )
            plan = replace(plan, expert_styles={})
    for router in routers_of(model.module) if blueprint.model.freeze_router else ():
        router.requires_grad_(False)
    for name in frozen:
        for parameter in model.module.get_submodule(name).parameters(recurse=False):
            parameter.requires_grad_(False)
    return plan, adapter


def _frozen_modules(model: LanguageModel, settings: ModelSettings) -> list[str]:
    """Those with weights of their own."""
    if not isinstance(model, VisionLanguageModel) or settings.vision is None:
        return []
    owners = (name for name, part in model.module.named_modules() if list(part.parameters(recurse=False)))
    return [name for name in owners if model.part_of(name) in settings.vision.freeze]


def load_model(
    blueprint: Blueprint, team: ShardedTeam | None, value_head: bool = False
) -> tuple[LanguageModel, "Adapter | None"]:
    folder, backend, device = blueprint.files.local_folder(), blueprint.backend, blueprint.device
    model = (
        blueprint.blank()
        if team
        else blueprint.kind.load(folder, torch.float32, device, blueprint.model.trust_remote_code)
    )
    model.sight = blueprint.sight
    plan, adapter = prepare(model, blueprint)
    if value_head:
        model.add_value_head()
    if team:
        team.shard(model, plan)
        load_weights(model, blueprint.blank().module, folder, torch.device("cpu") if backend.cpu_offload else device)
        return_freed_memory()
        if adapter:
            adapter.initialise()
        with torch.no_grad(), without_fp8(model):
            model.choose_path()
            # In its first pass FSDP2 notes which weights are frozen, so that must not be one without the adapters.
            model(lambda: model.features([np.ones(1, dtype=np.int64)]))
        team.settle(model)
        require_fast_path(model, backend)
    if backend.compile:
        compile_layers(model.module)
    return model, adapter
