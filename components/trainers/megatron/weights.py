"""The model's weights under transformers' names: reading those that a run starts from, and gathering new ones."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from pawl.components.errors import PawlError
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.offload import readable
from pawl.components.models.precision import float32_parameters
from pawl.components.models.shards import box
from pawl.components.trainers.megatron.lora import Target
from pawl.components.trainers.megatron.stored_weights import StoredWeights
from pawl.components.trainers.snapshot import TensorShard
from pawl.components.trainers.torch_building import ModelSpec, prepare

if TYPE_CHECKING:  # It imports peft, which is slow.
    from pawl.components.models.adapter import Adapter

VALUE_HEAD = "value_head.weight"
_SCORE = "score.weight"


class Original:
    """The stock model, prepared by the torch back end's code so that both agree on names, adapters and freezing."""

    def __init__(self, model_spec: ModelSpec) -> None:
        self.stock, self.model = model_spec.blank().module, model_spec.blank()  # The first stays as it is.
        tensors = {name: slot.tensor for name, slot in weight_slots(self.stock).items()}
        wide = float32_parameters(self.stock)
        self.stock_shapes = {name: tuple(x.shape) for name, x in tensors.items()}
        self.buffers = {name for name, x in tensors.items() if not isinstance(x, torch.nn.Parameter)}
        self.never_rounded = self.buffers | {name for name, x in tensors.items() if x in wide}
        self.files = StoredWeights(model_spec.files.local_folder(), self.stock)
        _, self.adapter = prepare(self.model, model_spec)
        learning = {name: x for name, x in self.model.module.named_parameters() if x.requires_grad}
        self.trained = dict.fromkeys(learning)  # An ordered set.
        self.shapes = self.stock_shapes | {name: tuple(x.shape) for name, x in learning.items()}
        self.shapes[VALUE_HEAD] = 1, self.stock.config.get_text_config().hidden_size
        self._score = next((name for name in learning if name.startswith("score.")), None)
        self.targets = dict(self._targets(self.adapter)) if self.adapter else {}  # By the name of the adapted weight.

    def trained_as(self, stock_name: str) -> str:
        """Return the name under which a stock weight is trained. peft trains a copy of a classifier's head."""
        return self._score if self._score and stock_name == _SCORE else stock_name

    def read(self, name: str, offset: Sequence[int], size: Sequence[int]) -> Tensor:
        """Return a box of a tensor's values as they are before the first update."""
        if self.adapter and (values := self.adapter.initial(name)) is not None:
            return values[box(offset, size)]
        name = _SCORE if name == self._score else name
        is_new = name not in self.stock_shapes or (name == _SCORE and name not in self.files)
        return torch.zeros(*size) if is_new else self.files.read(name, offset, size)

    def _targets(self, adapter: "Adapter") -> Iterator[tuple[str, Target]]:
        from pawl.components.models.adapter import TRAINED

        for name, layer in adapter.layers.items():
            a, b = map(adapter.name_of, adapter.matrices(name))
            if a in self.trained or adapter.settings.adapter:  # A frozen router's new adapter stays at zero.
                is_transposed = getattr(layer.get_base_layer(), "is_transposed", False)
                yield name, Target(a, b, layer.r[TRAINED], layer.scaling[TRAINED], is_transposed)


class WholeWeights:
    """Puts whole weights together from the `shards` that each rank holds. All ranks must make the same calls."""

    def __init__(self, original: Original, shards: Iterable[TensorShard], device: torch.device) -> None:
        self._original, self._device = original, device
        self._shards: dict[str, list[TensorShard]] = {}
        for shard in shards:
            self._shards.setdefault(shard.name, []).append(shard)
        self._require_all_weights()

    def stream(self, dtype: torch.dtype, frozen_from_files: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yield each weight or, with LoRA, what learns. The stages hold frozen ones only in the compute precision."""
        original = self._original
        for name in original.trained if original.adapter else original.stock_shapes:
            if frozen_from_files and name not in original.trained and name not in original.buffers:
                yield name, self._from_files(name)
            else:
                yield name, self.gather(name, torch.float32 if name in original.never_rounded else dtype)
        original.files.close()

    def gather(self, name: str, dtype: torch.dtype) -> Tensor:
        """Gather a tensor on the first rank by a sum with zeros, which needs no link from every rank to the first."""
        whole = torch.zeros(self._original.shapes[name], dtype=dtype, device=self._device)
        for shard in self._shards.get(name, ()):
            whole[box(shard.offset, shard.values.shape)] = readable(shard.values)
        dist.reduce(whole, 0)
        return whole

    def _from_files(self, name: str) -> Tensor:
        shape = self._original.shapes[name]
        if dist.get_rank():
            return torch.empty(shape, device="meta")
        return self._original.read(name, [0] * len(shape), shape).to(self._device, torch.float32)

    def _require_all_weights(self) -> None:
        """Refuse a model with a weight that no layer holds, as another version of transformers might add."""
        names = [self._original.trained_as(name) for name in self._original.stock_shapes]
        counts = [sum(shard.values.numel() for shard in self._shards.get(name, ())) for name in names]
        dist.all_reduce(held := torch.tensor(counts, device=self._device))
        for name, count in zip(names, held.tolist(), strict=True):
            if count != math.prod(self._original.shapes[name]):
                raise PawlError(f"The Megatron back end has no place for {name}. Set train.backend.type=torch.")
