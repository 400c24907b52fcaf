"""Images for vLLM and SGLang, which are given features and never pixels.

So the code that reads an image is the trainer's, whatever the engine's own processor would make of it.
"""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pawl.components.engines.base import Request
from pawl.components.images.sight import Sight
from pawl.components.models.layerwise import stored_weights
from pawl.components.models.vision_model import VisionLanguageModel

_KEPT_BYTES = 1 << 30  # Of the features that were last used: an episode needs its own again in each turn.


class Tower:
    """Takes over a model on the meta device, and gives memory to all of it but the decoder."""

    def __init__(self, model: VisionLanguageModel, sight: Sight, dtype: torch.dtype, device: torch.device) -> None:
        self._model, self._sight = model, sight
        model.sight, model.device = sight, device
        self.names = {name for name in model.slots if model.part_of(name) != "language"}
        for name in self.names:
            slot = model.slots[name]
            setattr(
                slot.owner, slot.attribute, torch.nn.Parameter(torch.zeros_like(slot.tensor, dtype=dtype, device="cpu"))
            )
        self._features: OrderedDict[str, bytes] = OrderedDict()
        self.wake()

    def read(self, folder: Path, stock: Any) -> None:
        for name, tensor in stored_weights(self._model, stock, folder):
            self.load({name: tensor})

    @torch.no_grad()
    def load(self, bucket: Mapping[str, Tensor]) -> None:
        for name in self.names.intersection(bucket):
            self._model.slots[name].tensor.copy_(bucket[name])
        self._features.clear()
        self._sight.forget()

    def sleep(self) -> None:
        self._move(torch.device("cpu"))

    def wake(self) -> None:
        self._move(self._model.device)

    def checked(self, request: Request) -> Request:
        self._sight.keys(np.array(request.prompt_ids), request.media)
        return request.ending_on(self._sight.format.token_id)

    def describe(self, token_ids: Sequence[int], media: Sequence[str]) -> dict[str, Any]:
        """What the child needs besides the ids. Equal features are one object, so they are pickled once."""
        sight, ids = self._sight, np.array(token_ids)
        images = [
            {
                "sha256": shown.sha256,
                "starts": shown.where[:: shown.footprint.length].tolist(),
                "length": shown.footprint.length,
                "grid": shown.footprint.grid if sight.format.has_axes else None,
                "features": self._features_of(shown.sha256),
            }
            for shown in sight.locate(ids, media)
        ]
        if not sight.format.has_axes:
            return {"images": images}
        keys = sight.keys(ids, media)
        shifts = sight.shifts(keys)
        positions = np.arange(len(ids)) + shifts.cumsum() - shifts + sight.axes(keys)
        return {"images": images, "positions": positions.tolist()}

    def _move(self, device: torch.device) -> None:
        self._model.module.get_encoder("image").to(device)  # It has buffers too.
        for name in self.names:
            tensor = self._model.slots[name].tensor
            tensor.data = tensor.data.to(device)

    @torch.no_grad()
    def _features_of(self, sha256: str) -> bytes:
        """In float32, with a row for each token that holds its levels side by side."""
        if sha256 not in self._features:
            self._features[sha256] = self._model.encode(sha256).transpose(0, 1).float().cpu().numpy().tobytes()
            while len(self._features) > 1 and sum(map(len, self._features.values())) > _KEPT_BYTES:
                self._features.popitem(last=False)
        self._features.move_to_end(sha256)
        return self._features[sha256]
