"""Giving a sharded model on the meta device its weights. Each rank reads only its own part of the files."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from pawl.components.errors import InputError
from pawl.components.models.files import weight_files
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.shards import local


def load_shards(model: LanguageModel, stock: Any, folder: Path, resting: torch.device) -> None:
    """`stock` is the same model, untouched and on the meta device, under whose names transformers reads the files."""
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        slices = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
        # Whole shapes first: of a tensor that is too large, every rank would get a part that fits.
        _read(stock, {name: torch.empty(x.get_shape(), device="meta") for name, x in slices.items()}, folder, "meta")
        for slot in model.slots.values():
            for name in slot.names if isinstance(slot.tensor, torch.nn.Parameter) else ():
                path, _, attribute = name.rpartition(".")
                setattr(stock.get_submodule(path), attribute, slot.tensor)
        missing = _read(stock, slices, folder, "cpu")
    found = {name: x for name, x in stock.state_dict().items() if name not in missing}
    model.require_weights(folder, {name for name, slot in model.slots.items() if found.keys().isdisjoint(slot.names)})

    buffers = [(part, name, x) for part in model.modules() for name, x in part.named_buffers(recurse=False)]
    model.to_empty(device=resting)
    for part, name, buffer in buffers:
        setattr(part, name, buffer.to(model.device))
    for parameter in model.parameters():
        local(parameter).zero_()
    for slot in model.slots.values():
        for name in [name for name in slot.names if name in found][:1]:
            local(slot.tensor).copy_(local(found[name]))


def _read(stock: Any, tensors: dict[str, Any], folder: Path, device: str) -> set[str]:
    """Returns the names of the weights that are missing."""
    mapping: Any = get_model_conversion_mapping(stock)
    settings = LoadStateDictConfig(dtype=torch.float32, weight_mapping=mapping, device_map={"": device})
    report, _ = convert_and_load_state_dict_in_model(stock, tensors, settings)
    if faults := [name for name, *_ in report.mismatched_keys] or list(report.conversion_errors):
        raise InputError(f"{folder}: the weights of {min(faults)} do not fit the model's config.json")
    return report.missing_keys
