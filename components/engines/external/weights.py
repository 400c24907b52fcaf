"""From the trainer's tensors to those of a checkpoint, which are what the engines' loaders take."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from pawl.components.engines.fp8_layout import Fp8Layout
from pawl.components.errors import InputError, PawlError
from pawl.components.models.language_model import LanguageModel
from pawl.components.recipe.engine import Fp8Settings


class CheckpointFormat:
    """`model` may be on the meta device. Tensors are cast and quantised on `device`."""

    def __init__(self, model: LanguageModel, dtype: torch.dtype, device: torch.device, fp8: Fp8Settings | None) -> None:
        self._module, self._dtype, self._device = model.module, dtype, device
        blanks = {name: tensor.to("meta") for name, tensor in model.weights().items()}
        self.shapes = {name: tensor.shape for name, tensor in blanks.items()}
        self._parameters = {name for name, _ in model.module.named_parameters()}
        stored = revert_weight_conversion(self._module, dict(blanks))
        self._renamed = {name for name in blanks if name not in stored or stored[name].shape != blanks[name].shape}
        if {part for name, x in blanks.items() for part in self._as_stored(name, x)} != stored.keys():
            raise InputError("rollout.engine.type: this model's checkpoints join tensors that reach the engine apart")
        self.fp8 = Fp8Layout({name: tensor.shape for name, tensor in stored.items()}, fp8) if fp8 else None

    def require_known(self, bucket: Mapping[str, Tensor]) -> None:
        """The engines pass over names that they do not know, and cut a tensor that is too large."""
        for name, tensor in bucket.items():
            if self.shapes.get(name) != tensor.shape:
                raise PawlError(f"The engine's model has no weight {name} of shape {tuple(tensor.shape)}.")

    def convert(self, bucket: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
        for name, whole in bucket.items():
            for part, tensor in self._as_stored(name, whole.detach()).items():
                if self.fp8 and part.removesuffix(".weight") in self.fp8.quantised:
                    yield from self.fp8.convert(part, tensor.to(self._device))
                else:  # A buffer, such as a router's bias, may be one that the engine keeps in float32.
                    yield part, tensor.to(self._dtype) if name in self._parameters else tensor

    def _as_stored(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """Files name and divide some tensors otherwise than memory does, such as a layer's experts."""
        return revert_weight_conversion(self._module, {name: tensor}) if name in self._renamed else {name: tensor}
