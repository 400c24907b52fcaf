"""The vision tower for external engines, which are given image features and never pixels.

The trainer's code therefore reads every image, whatever the engine's processor would have made of it.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.base import Request
from pawl.components.images.inputs import ImageInputs
from pawl.components.models.layerwise import stored_weights
from pawl.components.models.vision_model import VisionLanguageModel

_CACHE_BYTES = 1 << 30  # For recently used features, since an episode needs its images again in every turn.


class VisionTower:
    """The vision part of a model. It takes a model on the meta device, and allocates all weights but the decoder's."""

    def __init__(
        self, model: VisionLanguageModel, image_inputs: ImageInputs, dtype: torch.dtype, device: torch.device
    ) -> None:
        self._model, self._image_inputs = model, image_inputs
        model.image_inputs, model.device = image_inputs, device
        self.names = {name for name in model.slots if model.part_of(name) != "language"}
        for name in self.names:
            slot = model.slots[name]
            zeros = torch.zeros_like(slot.tensor, dtype=dtype, device="cpu")
            if isinstance(slot.tensor, torch.nn.Parameter):  # A buffer has its memory already, and keeps its type.
                setattr(slot.owner, slot.attribute, torch.nn.Parameter(zeros))
        self._features: OrderedDict[str, bytes] = OrderedDict()
        self.wake()

    def read(self, folder: Path, trust_remote_code: bool) -> None:
        stock = self._model.blank(folder, trust_remote_code).module
        for name, tensor in stored_weights(self._model, stock, folder):
            self.load({name: tensor})

    @torch.no_grad()
    def load(self, bucket: Mapping[str, Tensor]) -> None:
        for name in self.names.intersection(bucket):
            self._model.slots[name].tensor.copy_(bucket[name])
        self._features.clear()
        self._image_inputs.forget()

    def sleep(self) -> None:
        self._move(torch.device("cpu"))

    def wake(self) -> None:
        self._move(self._model.device)

    def checked(self, request: Request) -> Request:
        self._image_inputs.keys(np.array(request.prompt_ids), request.media)
        return request.ending_on(self._image_inputs.format.token_id)

    def describe(self, token_ids: Sequence[int], media: Sequence[str]) -> dict[str, Any]:
        """Return the image inputs that the child needs. Equal features are one object, so they are pickled once."""
        image_inputs, ids = self._image_inputs, np.array(token_ids)
        images = [
            {
                "sha256": span.sha256,
                "starts": span.where[:: span.footprint.length].tolist(),
                "length": span.footprint.length,
                "grid": span.footprint.grid if image_inputs.format.has_axes else None,
                "features": self._features_of(span.sha256),
            }
            for span in image_inputs.locate(ids, media)
        ]
        if not image_inputs.format.has_axes:
            return {"images": images}
        keys = image_inputs.keys(ids, media)
        shifts = image_inputs.shifts(keys)
        positions = np.arange(len(ids)) + shifts.cumsum() - shifts + image_inputs.axes(keys)
        return {"images": images, "positions": positions.tolist()}

    def _move(self, device: torch.device) -> None:
        self._model.module.get_submodule(self._image_inputs.format.tower).to(device)  # This moves its buffers too.
        for name in self.names:
            tensor = self._model.slots[name].tensor
            tensor.data = tensor.data.to(device)

    @torch.no_grad()
    def _features_of(self, sha256: str) -> bytes:
        """Return an image's float32 features, with one row per token that holds all feature levels side by side."""
        if sha256 not in self._features:
            self._features[sha256] = self._model.encode(sha256).transpose(0, 1).float().cpu().numpy().tobytes()
            while len(self._features) > 1 and sum(map(len, self._features.values())) > _CACHE_BYTES:
                self._features.popitem(last=False)
        self._features.move_to_end(sha256)
        return self._features[sha256]
