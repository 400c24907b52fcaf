"""What an export takes from the model's release, so that it is whole and laid out as the release is.

A release may hold more than Pawl loads: the towers of a multimodal model, or layers for multi-token prediction.
"""

import copy
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from transformers import CONFIG_MAPPING
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from pawl.components.models.dequantising import Dequantised
from pawl.components.models.weight_files import read_mapping, stored_tensors, weight_files

# Buffers that old releases stored, and heads that the trained one replaces.
_LEFTOVERS = re.compile(r"(inv_freq|position_ids|\.attn\.(masked_)?bias)$|(^|\.)(lm_head|score|v_head)\.")
_LAYER = re.compile(r"(.*?layers\.)(\d+)\.")
_EMBEDDINGS, _HEAD = "embed_tokens.weight", "lm_head.weight"


@dataclass(frozen=True)
class Release:
    """The configuration and names under which a module is exported, and the tensors that go with it unchanged."""

    config: Any
    unloaded: dict[str, Tensor | Dequantised] = field(default_factory=dict)
    decoder_prefix: str | None = None  # Where the release keeps the decoder, if the module is only its language half.
    head_name: str = _HEAD

    @classmethod
    def of(cls, module: Any, loaded: set[str]) -> Self:
        """Describe the release that `module` came from. `loaded` has the names of its weights in memory."""
        folder, config = Path(module.name_or_path), copy.deepcopy(module.config)
        if not module.is_remote_code():  # Many releases name code that transformers has since taken in.
            vars(config).pop("auto_map", None)
        if not module.name_or_path or not all(map(Path.is_file, weight_files(folder))):
            return cls(config)
        stored, stated = stored_tensors(folder), read_mapping(folder / "config.json")
        unloaded = {name: stored[name] for name in _unloaded(module, loaded, list(stored))}
        if not stated.get("text_config") or hasattr(config, "text_config"):
            return cls(config, unloaded)
        embeddings = next((name for name in stored if name.endswith(_EMBEDDINGS) and name not in unloaded), None)
        if not (embeddings and module.can_generate() and stated["model_type"] in CONFIG_MAPPING):
            return cls(config)  # This language half, such as a classifier, has no whole form.
        for name in ("quantization_config", "auto_map"):
            stated.pop(name, None)
        config.architectures = None
        whole = CONFIG_MAPPING[stated["model_type"]].from_dict(stated)
        whole.text_config, whole.tie_word_embeddings = config, config.tie_word_embeddings
        head = next((name for name in stored if name.endswith(_HEAD)), _HEAD)
        return cls(whole, unloaded, embeddings.removesuffix(_EMBEDDINGS), head)

    def name(self, saved_name: str) -> str:
        """Return the release's name for a tensor that transformers would save from the module under `saved_name`."""
        if self.decoder_prefix is None or saved_name.startswith(self.decoder_prefix):
            return saved_name
        return self.head_name if saved_name.endswith(_HEAD) else self.decoder_prefix + saved_name.removeprefix("model.")


def _unloaded(module: Any, loaded: set[str], stored: list[str]) -> list[str]:
    mapping, text = get_model_conversion_mapping(module), module.config.get_text_config()
    renamings = [each for each in mapping if isinstance(each, WeightRenaming)]
    converters = [each for each in mapping if isinstance(each, WeightConverter)]
    known = dict.fromkeys([*loaded, *getattr(module, "all_tied_weights_keys", ())], True)
    extra_layers = getattr(text, "num_nextn_predict_layers", None) or getattr(text, "num_mtp_layers", None) or 0

    def is_loaded(name: str) -> bool:
        in_memory, _ = rename_source_key(name, renamings, converters, module.base_model_prefix, known)
        return name in known or in_memory in known

    read = set(filter(is_loaded, stored))
    stacks = {layer[1] for layer in map(_LAYER.match, read) if layer}

    def is_cut_off(name: str) -> bool:  # By an override of the number of layers.
        layer = _LAYER.match(name)
        return bool(layer and layer[1] in stacks and int(layer[2]) >= text.num_hidden_layers + extra_layers)

    return [name for name in stored if not (name in read or is_cut_off(name) or _LEFTOVERS.search(name))]
