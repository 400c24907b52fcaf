"""peft's names for an adapter's tensors, in memory and in its files, and the reading of those files."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from peft.utils.transformers_weight_conversion import convert_peft_adapter_state_dict_for_transformers
from safetensors import SafetensorError
from torch import Tensor

from pawl.components.errors import InputError, brief
from pawl.components.models.adapter_files import KEY, adapter_files
from pawl.components.models.named_weights import WeightSlot
from pawl.components.models.weight_files import mapped_tensors

TRAINED, START = "default", "start"  # The adapter that learns, and the frozen copy of a stored one.
ADAPTER_NAME = re.compile(rf"(\.modules_to_save)?\.({TRAINED}|{START})(?=\.|$)")  # Within a parameter's name.
_OF_THE_BASE = re.compile(r"\.(original_module|modules_to_save|token_adapter\.base_layer)\.")  # peft may save these.


def saved_name(parameter: str) -> str:
    return "base_model.model." + ADAPTER_NAME.sub("", parameter)


def read_adapter(peft_model: Any, slots: Mapping[str, WeightSlot], folder: Path) -> dict[str, Tensor]:
    """Return a stored adapter's tensors under the names of `slots`. Refuse one that was made for another model."""
    _, path = adapter_files(folder)
    try:
        stored = mapped_tensors(path)
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"cannot read {path} ({brief(error)})", key=KEY) from None
    # Adapters from before transformers fused the experts have a pair of matrices for each.
    stored = convert_peft_adapter_state_dict_for_transformers(peft_model, peft_model.peft_config[TRAINED], stored)
    found, unused = {}, {name for name in stored if not _OF_THE_BASE.search(name)}
    for name, slot in slots.items():
        first, *tied = (stored.get(saved_name(alias)) for alias in slot.names)
        unused -= set(map(saved_name, slot.names))
        has_rows, wanted = ".token_adapter." in name, tuple(slot.tensor.shape)
        if first is None and (has_rows or name.startswith("score.")):
            continue  # These are new in this run.
        if first is None or any(x is None or not x.equal(first) for x in tied):
            problem = "unties the model's embeddings" if tied else f"lacks {saved_name(name)}"
            raise InputError(f"it {problem}, so it does not fit model.name", key=KEY)
        if first.shape[has_rows:] != wanted[has_rows:]:  # The recipe may add tokens.
            raise InputError(f"its {saved_name(name)} has the shape {tuple(first.shape)}, not {wanted}", key=KEY)
        found[name] = first
    if hasattr(peft_model.get_base_model(), "score"):  # A classifier may start from a language model's adapter.
        unused = {name for name in unused if ".lm_head." not in name}
    if unused:
        raise InputError(f"the model has no place for its {min(unused)}", key=KEY)
    return found
