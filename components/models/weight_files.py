"""The files that hold a model's weights, in each of the formats that transformers loads."""

import json
import pickle
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from pawl.components.errors import InputError, brief

if TYPE_CHECKING:
    from torch import Tensor

    from pawl.components.models.dequantising import Dequantised

RELEASED_CONFIG = ".released_config.json"  # In a folder with an edited config.json, a link to the original.
# In the order in which transformers prefers them.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def entry_names(folder: Path) -> tuple[str, ...]:
    """Return the names of the file, or index of files, at which loading may begin. The first that exists is used."""
    stated = read_mapping(folder / "config.json").get("transformers_weights")
    return (stated,) if stated else _ENTRY_FILES


def weight_files(folder: Path) -> list[Path]:
    """Return the files from which transformers would load the folder's weights. They need not exist."""
    entries = [folder / name for name in entry_names(folder)]
    entry = next(filter(Path.is_file, entries), entries[0])
    if entry.suffix != ".json":
        return [entry]
    return [folder / name for name in sorted(set(read_mapping(entry).get("weight_map", {}).values()))]


def require_readable_weights(folder: Path, key: str) -> None:
    """Raise `InputError` for a weight file that is missing or cut short. `key` is the recipe key of the model."""
    for file in weight_files(folder) or [folder / _ENTRY_FILES[0]]:
        if not file.is_file():
            raise InputError(f"cannot read the weights, because {file} is missing", key=key)
        try:
            safe_open(file, "np") if file.suffix == ".safetensors" else mapped_tensors(file)
        except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise InputError(f"cannot read the weights in {file} ({brief(error)})", key=key) from None


def stored_tensors(folder: Path) -> dict[str, "Tensor | Dequantised"]:
    """Return all of a folder's weights by their names in the files. Index one, as in `x[...]`, to get its values."""
    from pawl.components.models.dequantising import dequantised
    from pawl.components.models.grown_tables import grown

    stored = {name: tensor for path in weight_files(folder) for name, tensor in mapped_tensors(path).items()}
    try:
        tensors = dequantised(stored)
    except InputError as error:
        raise InputError(f"{folder}: {error.message}", hint="Name the model that it was made from.") from None
    released, wanted = (vocabulary_size(read_mapping(folder / name)) for name in (RELEASED_CONFIG, "config.json"))
    return grown(tensors, released, wanted) if 0 < released < wanted else tensors


def vocabulary_size(config: Mapping[str, Any]) -> int:
    """Return the number of tokens that a config.json states, or 0."""
    return (config.get("text_config") or {}).get("vocab_size") or config.get("vocab_size") or 0


def mapped_tensors(path: Path, names: Collection[str] | None = None) -> dict[str, "Tensor"]:
    """Return a file's tensors, or those with these names. Their bytes are read only when they are used."""
    if path.suffix == ".safetensors":
        with safe_open(path, "pt") as file:
            stored = file.keys()
            return {name: file.get_tensor(name) for name in stored if names is None or name in names}
    import torch

    # torch cannot map the format that it wrote before version 1.6.
    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return {name: tensor for name, tensor in tensors.items() if names is None or name in names}


def read_mapping(path: Path) -> dict[str, Any]:
    """Return the object in one of a model's JSON files, or an empty one if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is damaged ({brief(error)})") from None
