"""The export of a checkpoint of any layout as a Hugging Face folder, by one process and one layer at a time."""

from pathlib import Path

import torch
from safetensors.torch import load, save_file
from torch import Tensor

from pawl.components.models.adapter_files import WEIGHT_FILES
from pawl.components.models.model_source import ModelSource
from pawl.components.models.precision import rounded_for_export
from pawl.components.trainers.model_writer import write_model
from pawl.components.trainers.snapshot import WEIGHTS, StoredSnapshot
from pawl.components.trainers.torch_building import ModelSpec, prepare


def export_checkpoint(
    model_spec: ModelSpec,
    checkpoint: Path,
    folder: Path,
    only_adapter: bool = False,
    dtype: torch.dtype = torch.float32,
) -> None:
    """Write the checkpoint's model into `folder`. Adapters are merged into it, and also saved in `adapter/`.

    With `only_adapter`, `folder` gets just the adapter. `dtype` is that of the model, and an adapter is float32.
    """
    model, stored = model_spec.blank(), StoredSnapshot(checkpoint)
    _, adapter = prepare(model, model_spec)
    if adapter:
        from pawl.components.trainers.adapter_export import export_merged  # It imports peft, which is slow to import.

        tensors = {name: stored.read(f"{WEIGHTS}/{name}") for name in adapter.trained()}
        if not only_adapter:
            export_merged(adapter, tensors, folder, model_spec.device, dtype)
        adapter.save(folder if only_adapter else folder / "adapter", tensors)
        return
    trained = {name for name, x in model.module.named_parameters() if x.requires_grad}

    def as_trained(name: str, original: Tensor) -> Tensor:
        is_stored = name in trained or f"{WEIGHTS}/{name}" in stored.shapes  # Such as a router's bias, a buffer.
        return stored.read(f"{WEIGHTS}/{name}") if is_stored else original.to(model.slots[name].tensor.dtype)

    weights = ((name, as_trained(name, original)) for name, original in model_spec.source.stored_weights())
    write_model(folder, model.module, model.weights(), weights, dtype=dtype)


def round_model(source: ModelSource, folder: Path, dtype: torch.dtype) -> None:
    """Write the weights and the configuration of an exported model into `folder` again, in `dtype`."""
    model = source.blank()
    blanks = model.weights()
    weights = ((name, x.to(blanks[name].dtype)) for name, x in source.stored_weights())
    write_model(folder, model.module, blanks, weights, dtype=dtype)


def round_adapter(folder: Path, dtype: torch.dtype) -> None:
    """Round the file of an exported adapter in place. A score head stays in float32."""
    path = folder / WEIGHT_FILES[0]
    stored = load(path.read_bytes())
    rounded = {name: x if ".score." in name else rounded_for_export(name, x, dtype) for name, x in stored.items()}
    save_file(rounded, path, metadata={"format": "pt"})
