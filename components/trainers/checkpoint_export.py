"""A checkpoint of any layout as a Hugging Face folder, in one process that holds one layer at a time."""

from collections.abc import Iterator
from pathlib import Path

from torch import Tensor
from torch.nn import Parameter

from pawl.components.models.layerwise import stored_weights
from pawl.components.trainers.model_writer import write_model
from pawl.components.trainers.snapshot import WEIGHTS, StoredSnapshot
from pawl.components.trainers.torch_building import Blueprint, prepare


def export_checkpoint(blueprint: Blueprint, checkpoint: Path, folder: Path) -> None:
    """With adapters, the model is the merged one, and they are also saved in `adapter/`."""
    model, stored = blueprint.blank(), StoredSnapshot(checkpoint)
    _, adapter = prepare(model, blueprint)
    trained = {name for name, x in model.module.named_parameters() if x.requires_grad}
    if adapter:
        adapter.restore({name: stored.read(f"{WEIGHTS}/{name}") for name in trained})

    def as_trained(name: str, original: Tensor) -> Tensor:
        slot = model.slots[name]
        if adapter is None or not isinstance(blank := slot.tensor, Parameter):
            return stored.read(f"{WEIGHTS}/{name}") if name in trained else original
        setattr(slot.owner, slot.attribute, Parameter(original, requires_grad=False))
        merged = adapter.merged(name)
        setattr(slot.owner, slot.attribute, blank)
        return merged

    def weights() -> Iterator[tuple[str, Tensor]]:
        new = dict(model.slots)
        for name, original in stored_weights(model, blueprint.blank().module, blueprint.files.local_folder()):
            del new[name]
            yield name, as_trained(name, original)
        for name, slot in new.items():
            yield name, as_trained(name, slot.tensor.new_zeros(slot.tensor.shape, device="cpu"))

    write_model(folder, model.module, model.weights(), weights())
    if adapter:
        adapter.save(folder / "adapter")
