"""The stock model that a run starts from: the names and shapes of its tensors, which are trained, and their values."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from pawl.components.trainers.megatron.base_weights import BaseWeights
from pawl.components.trainers.megatron.lora import Target
from pawl.components.trainers.torch_building import Blueprint, prepare

VALUE_HEAD = "value_head.weight"
_SCORE = "score.weight"


class Original:
    """It is prepared as the torch back end's model is, so the two agree on names, adapters and what is frozen."""

    def __init__(self, blueprint: Blueprint) -> None:
        self.model = blueprint.blank()
        self.stock_shapes = {name: tuple(x.shape) for name, x in self.model.weights().items()}
        self._files = BaseWeights(blueprint.files.local_folder(), self.stock_shapes)
        _, self._adapter = prepare(self.model, blueprint)
        learning = {name: x for name, x in self.model.module.named_parameters() if x.requires_grad}
        self.trained = dict.fromkeys(learning)  # An ordered set.
        self.shapes = self.stock_shapes | {name: tuple(x.shape) for name, x in learning.items()}
        self.shapes[VALUE_HEAD] = 1, self.model.module.config.hidden_size
        self._score = next((name for name in learning if name.startswith("score.")), None)

        self.targets: dict[str, Target] = {}  # By the name of the weight that each changes.
        names = {id(x): name for name, x in learning.items()}
        for name, layer in self._adapter.layers.items() if self._adapter else ():
            (a,), (b,), (rank,), (scaling,) = (x.values() for x in (layer.lora_A, layer.lora_B, layer.r, layer.scaling))
            if id(a.weight) in names:  # A frozen router's adapter stays at zero.
                self.targets[name] = Target(names[id(a.weight)], names[id(b.weight)], rank, scaling)
        self._adapted_by = {target.a_name: name for name, target in self.targets.items()}

    @property
    def output_name(self) -> str:
        return self._score or "lm_head.weight"

    def trained_as(self, stock_name: str) -> str:
        """With adapters, peft trains a copy of a classifier's head."""
        return self.output_name if stock_name == _SCORE else stock_name

    def read(self, name: str, offset: Sequence[int], size: Sequence[int]) -> Tensor:
        """A box of a tensor as it is before the first update."""
        name = _SCORE if name == self._score else name
        if name in self._adapted_by:
            return (
                self._initial_a(self._adapted_by[name], name)
                .narrow(0, offset[0], size[0])
                .narrow(1, offset[1], size[1])
            )
        is_new = name not in self.stock_shapes or (name == _SCORE and name not in self._files)
        return torch.zeros(*size) if is_new else self._files.read(name, offset, size)

    def save_adapter(self, folder: Path, trained: Mapping[str, Tensor]) -> None:
        assert self._adapter is not None
        self._adapter.restore(trained)
        self._adapter.save(folder)

    def _initial_a(self, adapted: str, name: str) -> Tensor:
        from pawl.components.models.adapter import initial_lora_a  # With it comes peft, which is slow to import.

        return initial_lora_a(adapted, self.shapes[name])
