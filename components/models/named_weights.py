"""A model's weights by name: where the stock model keeps each one, and how they are grouped for transfer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from torch import Tensor, nn


@dataclass(frozen=True)
class WeightSlot:
    """The attribute that holds a weight. Adapters and sharding replace tensors, but not slots."""

    owner: nn.Module
    attribute: str
    names: list[str]  # More than one if the tensor is tied.

    @property
    def tensor(self) -> Tensor:
        return getattr(self.owner, self.attribute)


def weight_slots(module: nn.Module) -> dict[str, WeightSlot]:
    """Return a module's slots by Hugging Face name, with tied tensors listed once."""
    slots: dict[int, WeightSlot] = {}
    for name, tensor in module.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        slots.setdefault(id(tensor), WeightSlot(module.get_submodule(path), attribute, [])).names.append(name)
    return {slot.names[0]: slot for slot in slots.values()}


def in_buckets(tensors: Iterable[tuple[str, Tensor]], max_bytes: int) -> Iterator[dict[str, Tensor]]:
    """Yield the tensors in buckets of at most `max_bytes`. A larger tensor gets a bucket to itself."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > max_bytes:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket
