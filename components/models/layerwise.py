"""The reading of a model's files one layer at a time. Each rank reads only its shard of a sharded weight."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import convert_and_load_state_dict_in_model
from transformers.modeling_utils import LoadStateDictConfig

from pawl.components.errors import InputError
from pawl.components.models.named_weights import WeightSlot, weight_slots
from pawl.components.models.shards import box, local, offset_of
from pawl.components.models.weight_files import stored_tensors

if TYPE_CHECKING:
    from pawl.components.models.language_model import LanguageModel


def load_weights(model: "LanguageModel", stock: Any, folder: Path, resting: torch.device) -> None:
    """Fill a model that is on the meta device from `folder`, leaving its parameters on the device `resting`."""
    buffers = [(part, name, x) for part in model.modules() for name, x in part.named_buffers(recurse=False)]
    model.to_empty(device=resting)
    for part, name, buffer in buffers:
        setattr(part, name, buffer.to(model.device))
    for parameter in model.parameters():
        local(parameter).zero_()
    for name, tensor in stored_weights(model, stock, folder):
        local(model.slots[name].tensor).copy_(local(tensor))


def stored_weights(model: "LanguageModel", stock: Any, folder: Path) -> Iterator[tuple[str, Tensor]]:
    """Yield each stored weight by slot name, in float32 and sharded as its slot is. Skip new weights and empty shards.

    `stock` is the same model, untouched and on the meta device, under whose names transformers reads the files.
    """
    return read_slots(model.slots, stock, folder, model.loader.require_weights)


def read_slots(
    slots: Mapping[str, WeightSlot], stock: Any, folder: Path, check_missing: Callable[[Path, set[str]], object]
) -> Iterator[tuple[str, Tensor]]:
    """Do the work of `stored_weights`. `check_missing` is given the names of the slots that the folder lacks."""
    mapping: Any = get_model_conversion_mapping(stock)

    def read(tensors: dict[str, Any], device: str) -> tuple[set[str], set[str]]:
        """Load `tensors` into `stock`. Return the names that are missing, and the names that do not fit."""
        settings = LoadStateDictConfig(dtype=torch.float32, weight_mapping=mapping, device_map={"": device})
        report, _ = convert_and_load_state_dict_in_model(stock, tensors, settings)
        return report.missing_keys, {name for name, *_ in report.mismatched_keys} | set(report.conversion_errors)

    stored = stored_tensors(folder)
    # Check the whole shapes first, because every rank's shard of a tensor that is too large would still fit.
    missing, misfits = read({name: torch.empty(x.shape, device="meta") for name, x in stored.items()}, "meta")
    if misfits:
        raise InputError(f"{folder}: the weights of {min(misfits)} do not fit the model's config.json")
    sources = {name: [x for x in slot.names if x not in missing] for name, slot in slots.items()}
    check_missing(folder, {name for name, found in sources.items() if not found})
    due = {found[0]: name for name, found in sources.items() if found and local(slots[name].tensor).numel()}

    stock_slots = {name: slot for slot in weight_slots(stock).values() for name in slot.names}
    # transformers takes a shard before it splits a fused tensor, which would give the wrong rows of each part.
    parts = [x for converter in mapping if len(converter.target_patterns) > 1 for x in converter.target_patterns]
    read_whole = {name for name in stock_slots if any(part in name for part in parts)}
    blanks = {x: _blank_like(slot.tensor, x in read_whole) for slot in slots.values() for x in slot.names}
    for name, slot in stock_slots.items():
        setattr(slot.owner, slot.attribute, blanks[name])
    for layer in _by_layer(stored):
        absent, misfits = read(layer, "cpu")
        for name in [name for name in stock_slots if name not in absent and name not in misfits]:
            if name in due:
                tensor, like = stock_slots[name].tensor, slots[due[name]].tensor
                yield due.pop(name), tensor[box(offset_of(like), local(like).shape)] if name in read_whole else tensor
            setattr(stock_slots[name].owner, stock_slots[name].attribute, blanks[name])
    if due:
        raise InputError(f"{folder}: transformers cannot read {min(due)} by layer or in shards")


def _blank_like(tensor: Tensor, is_whole: bool) -> Tensor:
    blank = torch.empty_like(tensor, device="meta")
    if is_whole:
        blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
    return torch.nn.Parameter(blank, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else blank


def _by_layer(tensors: dict[str, Any]) -> list[dict[str, Any]]:
    """Group the tensors by layer. All those outside the layers form one group."""
    layers: dict[str, dict[str, Any]] = defaultdict(dict)
    for name, tensor in tensors.items():
        layers[layer[0] if (layer := re.match(r".*?\.\d+\.", name)) else ""][name] = tensor
    return list(layers.values())
