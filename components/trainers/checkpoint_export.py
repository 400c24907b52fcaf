"""The export of a checkpoint of any layout as a Hugging Face folder, by one process and one layer at a time."""

from pathlib import Path

from torch import Tensor

from pawl.components.trainers.model_writer import write_model
from pawl.components.trainers.snapshot import WEIGHTS, StoredSnapshot
from pawl.components.trainers.torch_building import ModelSpec, prepare


def export_checkpoint(model_spec: ModelSpec, checkpoint: Path, folder: Path, only_adapter: bool = False) -> None:
    """Write the checkpoint's model into `folder`. Adapters are merged into it, and also saved in `adapter/`.

    With `only_adapter`, `folder` gets just the adapter.
    """
    model, stored = model_spec.blank(), StoredSnapshot(checkpoint)
    _, adapter = prepare(model, model_spec)
    if adapter:
        from pawl.components.trainers.adapter_export import export_merged  # It imports peft, which is slow to import.

        tensors = {name: stored.read(f"{WEIGHTS}/{name}") for name in adapter.trained()}
        if not only_adapter:
            export_merged(adapter, tensors, folder, model_spec.device)
        adapter.save(folder if only_adapter else folder / "adapter", tensors)
        return
    trained = {name for name, x in model.module.named_parameters() if x.requires_grad}

    def as_trained(name: str, original: Tensor) -> Tensor:
        is_stored = name in trained or f"{WEIGHTS}/{name}" in stored.shapes  # Such as a router's bias, a buffer.
        return stored.read(f"{WEIGHTS}/{name}") if is_stored else original.to(model.slots[name].tensor.dtype)

    weights = ((name, as_trained(name, original)) for name, original in model_spec.source.stored_weights())
    write_model(folder, model.module, model.weights(), weights)
