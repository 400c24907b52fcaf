"""Folders that hold a model with another config.json. Their other files are links, so they take no room.

Every library and engine reads a model's configuration from its folder, so this is the one place that changes it.
"""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pawl.components.core import locks
from pawl.components.core.files import digest_of, write_atomically
from pawl.components.core.home import private_folder
from pawl.components.models.families import family_of
from pawl.components.models.weight_files import RELEASED_CONFIG, read_mapping, vocabulary_size

_CONFIG, _MODELOPT_CONFIG, _QUANTISATION = "config.json", "hf_quant_config.json", "quantization_config"


def with_overrides(folder: Path, overrides: Mapping[str, Any]) -> Path:
    """Return a folder whose configuration has these values. A mapping changes only the keys that it names.

    If the model's family has a `native_config`, that is applied first.
    """
    stored = read_mapping(folder / _CONFIG)
    rewrite = family_of(stored.get("model_type", "")).native_config
    config = _merged(rewrite(stored) if rewrite else stored, overrides)
    return _edited(folder, config) if overrides or config != stored else folder


def with_vocabulary(folder: Path, overrides: Mapping[str, Any], size: int) -> dict[str, Any]:
    """Return the overrides, with a vocabulary of at least `size` tokens. `stored_tensors` then grows the embeddings."""
    config = read_mapping(folder / _CONFIG)
    if (stored := vocabulary_size(config)) >= size:
        return dict(overrides)

    def sizes(part: Mapping[str, Any]) -> dict[str, Any]:  # Gemma has a second table, with a key of its own.
        return {name: size for name, value in part.items() if name.startswith("vocab_size") and value == stored}

    nested = {"text_config": sizes(config["text_config"])} if config.get("text_config") else {}
    return _merged(overrides, sizes(config) | nested)


def restore_stated_config(export: Path, release: Path, overrides: Mapping[str, Any]) -> None:
    """Give an export the configuration and the code of its release, if the family's `native_config` replaced them.

    The engines read such a model only under the keys that its release has, which transformers would rename.
    """
    stated = read_mapping(release / _CONFIG)
    if family_of(stated.get("model_type", "")).native_config:
        stated.pop(_QUANTISATION, None)
        (export / _CONFIG).write_text(json.dumps(_merged(stated, overrides), indent=2))
        for file in release.glob("*.py"):
            shutil.copyfile(file, export / file.name)


def without_quantisation(folder: Path) -> Path:
    """Return a folder that describes the model as unquantised, for an engine that is sent its weights."""
    config = read_mapping(folder / _CONFIG)
    removed = [part.pop(_QUANTISATION, None) for part in (config, config.get("text_config") or {})]
    return _edited(folder, config, _MODELOPT_CONFIG) if any(removed) or (folder / _MODELOPT_CONFIG).exists() else folder


def _merged(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(config)
    for name, value in overrides.items():
        # Under its other name, the setting would be ignored or would replace the stored one whole, base included.
        if name in (spellings := ("rope_parameters", "rope_scaling")):
            name = next((spelling for spelling in spellings if config.get(spelling)), name)
            if isinstance(value, Mapping) and "type" in value:  # A stored `rope_type` would win over this older name.
                value = {"rope_type": value["type"], **value}
        is_nested = isinstance(value, Mapping) and isinstance(merged.get(name), Mapping)
        merged[name] = _merged(merged[name], value) if is_nested else value
    return merged


def _edited(folder: Path, config: Mapping[str, Any], *left_out: str) -> Path:
    linked = sorted(path for path in folder.absolute().iterdir() if path.name not in (_CONFIG, *left_out))
    text, parent = json.dumps(config, indent=2), private_folder("models")
    edited = parent / digest_of(text, list(map(str, linked)))[:16]
    with locks.lock(parent / ".lock"):
        if not (edited / _CONFIG).exists():  # It is written last.
            edited.mkdir(exist_ok=True)
            for path in linked:
                (edited / path.name).unlink(missing_ok=True)
                (edited / path.name).symlink_to(path)
            if not (edited / RELEASED_CONFIG).exists():
                (edited / RELEASED_CONFIG).symlink_to(folder.absolute() / _CONFIG)
            write_atomically(edited / _CONFIG, text.encode())
    return edited
