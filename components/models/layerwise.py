"""Reading a model's files one layer at a time. Of a sharded weight, each rank reads only its own part."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from pawl.components.errors import InputError
from pawl.components.models.files import weight_files
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.shards import local
from pawl.components.models.slots import weight_slots


def load_weights(model: LanguageModel, stock: Any, folder: Path, resting: torch.device) -> None:
    """Fill a model on the meta device, whose parameters are then on `resting`."""
    buffers = [(part, name, x) for part in model.modules() for name, x in part.named_buffers(recurse=False)]
    model.to_empty(device=resting)
    for part, name, buffer in buffers:
        setattr(part, name, buffer.to(model.device))
    for parameter in model.parameters():
        local(parameter).zero_()
    for name, tensor in stored_weights(model, stock, folder):
        local(model.slots[name].tensor).copy_(local(tensor))


def stored_weights(model: LanguageModel, stock: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """By the name of the model's slot, in float32, and sharded as that is. New weights and empty parts are left out.

    `stock` is the same model, untouched and on the meta device, under whose names transformers reads the files.
    """
    mapping: Any = get_model_conversion_mapping(stock)

    def read(tensors: dict[str, Any], device: str) -> tuple[set[str], set[str]]:
        """The names that are missing, and those that do not fit."""
        settings = LoadStateDictConfig(dtype=torch.float32, weight_mapping=mapping, device_map={"": device})
        report, _ = convert_and_load_state_dict_in_model(stock, tensors, settings)
        return report.missing_keys, {name for name, *_ in report.mismatched_keys} | set(report.conversion_errors)

    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        slices = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
        # Whole shapes first: of a tensor that is too large, every rank would get a part that fits.
        missing, faults = read({name: torch.empty(x.get_shape(), device="meta") for name, x in slices.items()}, "meta")
        if faults:
            raise InputError(f"{folder}: the weights of {min(faults)} do not fit the model's config.json")
        sources = {name: [x for x in slot.names if x not in missing] for name, slot in model.slots.items()}
        model.require_weights(folder, {name for name, found in sources.items() if not found})
        due = {found[0]: name for name, found in sources.items() if found and local(model.slots[name].tensor).numel()}

        places = {name: slot for slot in weight_slots(stock).values() for name in slot.names}
        blanks = {x: _blank_like(slot.tensor) for slot in model.slots.values() for x in slot.names}
        for name, place in places.items():
            setattr(place.owner, place.attribute, blanks[name])
        for layer in _by_layer(slices):
            absent, faults = read(layer, "cpu")
            for name in [name for name in places if name not in absent and name not in faults]:
                if name in due:
                    yield due.pop(name), places[name].tensor
                setattr(places[name].owner, places[name].attribute, blanks[name])
        if due:
            raise InputError(f"{folder}: transformers cannot read {min(due)} by layer or in parts")


def _blank_like(tensor: Tensor) -> Tensor:
    blank = torch.empty_like(tensor, device="meta")
    return torch.nn.Parameter(blank, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else blank


def _by_layer(tensors: dict[str, Any]) -> list[dict[str, Any]]:
    """What is outside the layers counts as one."""
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layers[layer[0] if (layer := re.match(r".*?\.\d+\.", name)) else ""][name] = tensor
    return list(layers.values())
