"""Making this rank's stage and filling it with its parts of the stock model."""

from dataclasses import dataclass

import torch

from pawl.components.recipe.megatron import MegatronSettings
from pawl.components.trainers.megatron.configuration import megatron_config
from pawl.components.trainers.megatron.lora import Lora
from pawl.components.trainers.megatron.original import VALUE_HEAD, Original
from pawl.components.trainers.megatron.placement import Placement, place
from pawl.components.trainers.megatron.stage import Stage


@dataclass(frozen=True)
class LoadedStage:
    stage: Stage
    placements: list[Placement]
    lora: Lora | None


def load_stage(
    original: Original,
    backend: MegatronSettings,
    dtype: torch.dtype,
    device: torch.device,
    value_head: bool = False,
    frozen: bool = False,
) -> LoadedStage:
    """Trained weights are left to the optimiser, which needs them in float32."""
    blank = original.model.module
    stage = Stage(blank, megatron_config(blank.config, backend, dtype), device, value_head)
    placements = place(stage, original.shapes, original.output_name)
    lora = Lora(stage, placements, original.targets) if original.targets else None
    placements += lora.placements if lora else []
    for placement in placements:
        name = placement.blocks[0].name
        placement.parameter.detach().zero_()  # For the rows that pad the vocabulary.
        if frozen or not (name in original.trained or name == VALUE_HEAD):
            placement.fill(placement.parameter.requires_grad_(False), original.read)
    return LoadedStage(stage, placements, lora)
