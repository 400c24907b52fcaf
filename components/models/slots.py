"""Where a stock model keeps its weights. Adapters and sharding replace the tensors, but leave them in these places."""

from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class Slot:
    owner: nn.Module
    attribute: str
    names: list[str]  # More than one if the tensor is tied.

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.attribute)


def weight_slots(module: nn.Module) -> dict[str, Slot]:
    """By Hugging Face name, with tied tensors once."""
    slots: dict[int, Slot] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        slots.setdefault(id(tensor), Slot(module.get_submodule(path), attribute, [])).names.append(name)
    return {slot.names[0]: slot for slot in slots.values()}
