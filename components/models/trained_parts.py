"""The choice of what learns in a model, and the loading of one that has adapters. Trainers and engines share both."""

from typing import TYPE_CHECKING

import torch

from pawl.components.config.model import ModelSettings
from pawl.components.core.hardware import return_freed_memory
from pawl.components.errors import InputError
from pawl.components.models import nf4
from pawl.components.models.cpu_linear import speed_up_linear_layers
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.model_source import ModelSource
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.precision import Unrounded, round_parameters
from pawl.components.models.shards import fill, local
from pawl.components.models.structure import routers_of
from pawl.components.models.vision_model import VisionLanguageModel

if TYPE_CHECKING:
    from pawl.components.models.adapter import Adapter


def choose_trained_parts(model: LanguageModel, source: ModelSource) -> "Adapter | None":
    """Apply the recipe's adapters and freezing to a stock model. On a blank model, this checks the recipe."""
    settings, adapter = source.settings, None
    if settings.freeze_router and not routers_of(model.module):
        raise InputError(f"{source.files.name} is not a mixture of experts with routers", key="model.freeze_router")
    if settings.lora:
        from pawl.components.models.adapter import Adapter  # It imports peft, which is slow to import.

        adapter = Adapter(model, settings.lora, source, _frozen_modules(model, settings))
    for router in routers_of(model.module) if settings.freeze_router else ():
        router.requires_grad_(False)
    if isinstance(model, VisionLanguageModel) and settings.vision:
        for name, parameter in model.module.named_parameters():
            parameter.requires_grad &= model.part_of(name) not in settings.vision.freeze
    return adapter


def open_unsharded(source: ModelSource, device: torch.device) -> LanguageModel:
    """Load the stock model. One for NF4 stays blank until `finish_unsharded`, so that it is never whole."""
    lora, folder = source.settings.lora, source.files.local_folder()
    if lora and lora.base == "nf4":
        return source.blank()
    model = source.kind.load(folder, source.dtype, device, source.settings.trust_remote_code)
    if lora and hasattr(model.module, "score"):  # This restores the head, which trains in float32.
        model.read_unrounded(folder, source.settings.trust_remote_code)
    return model


def finish_unsharded(model: LanguageModel, adapter: "Adapter", device: torch.device) -> Unrounded:
    """Make a model with adapters ready to compute. Return the float32 values of only the tensors that learn."""
    if adapter.quantised:
        round_parameters(model.module, adapter.source.dtype, only_frozen=True)
        model.device, model.dtype = device, adapter.source.dtype
        fill_quantised(model, adapter.source, device)
        adapter.initialise()
    unrounded = round_parameters(model.module, model.dtype)  # peft makes its adapters in float32.
    if adapter.quantised:
        speed_up_linear_layers(model.module)
        model.choose_path()
        return_freed_memory()
    return {parameter: values for parameter, values in unrounded.items() if parameter.requires_grad}


def load_with_adapters(source: ModelSource, device: torch.device) -> tuple[LanguageModel, "Adapter"]:
    """Load the policy as a single trainer rank has it before the first update."""
    model = open_unsharded(source, device)
    adapter = choose_trained_parts(model, source)
    assert adapter is not None
    finish_unsharded(model, adapter, device)
    return model, adapter


def fill_quantised(model: LanguageModel, source: ModelSource, resting: torch.device) -> None:
    """Fill a blank model in NF4, which may be sharded, one weight at a time. Its parameters stay on `resting`."""
    buffers = [(part, name, x) for part in model.modules() for name, x in part.named_buffers(recurse=False)]
    tied = [slot.names for slot in weight_slots(model).values() if len(slot.names) > 1]
    model.to_empty(device=resting)
    for first, *others in tied:  # `to_empty` unties them.
        for path, _, attribute in (name.rpartition(".") for name in others):
            setattr(model.get_submodule(path), attribute, model.get_parameter(first))
    for part, name, buffer in buffers:
        setattr(part, name, buffer.to(model.device))
    for parameter in model.parameters():
        local(parameter).zero_()
    for name, weight in source.stored_weights():
        if (packed := nf4.bytes_of(model.slots[name])) is None:
            fill(model.slots[name].tensor, weight)
        else:
            fill(packed, nf4.quantise(weight, model.device))


def _frozen_modules(model: LanguageModel, settings: ModelSettings) -> list[str]:
    """Return the names of the modules that `model.vision.freeze` covers and that directly hold parameters."""
    if not isinstance(model, VisionLanguageModel) or settings.vision is None:
        return []
    owners = (name for name, part in model.module.named_modules() if list(part.parameters(recurse=False)))
    return [name for name in owners if model.part_of(name) in settings.vision.freeze]
