"""A stock image-text model. Its decoder is given embeddings, among which the images' features have their places."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from pawl.components.errors import InputError, PawlError
from pawl.components.images.formats import FORMATS
from pawl.components.models.attention import Attention
from pawl.components.models.language_model import LanguageModel
from pawl.components.recipe.images import ModelPart


@dataclass(frozen=True, eq=False)
class _Encoded:
    """Rows read `features`, which collects their gradients. `computed` takes those on through the tower."""

    features: Tensor  # [levels, tokens, hidden]. The first level is embeddings; Qwen3-VL adds the rest after layers.
    computed: Tensor
    had_gradients_on: bool


class VisionLanguageModel(LanguageModel):
    """Where a `LanguageModel` takes ids, it takes keys; see `Sight`. An image is encoded once until it is released."""

    auto_class = AutoModelForImageTextToText

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._encoded: dict[str, _Encoded] = {}
        self._require_sharing()

    def choose_path(self) -> None:
        super().choose_path()
        self._require_sharing()

    def part_of(self, name: str) -> ModelPart:
        """Of a module or a parameter."""
        family, dotted = FORMATS[self.module.config.model_type], f"{name}."
        if dotted.startswith(tuple(f"{start}." for start in family.connector)):
            return "connector"
        return "tower" if dotted.startswith(f"{family.tower}.") else "language"

    def shifts(self, token_ids: np.ndarray) -> np.ndarray:
        return self.sight.shifts(token_ids) if self.sight else super().shifts(token_ids)

    def forward_row(self, token_ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        embeddings, keys = self.module.get_input_embeddings()(token_ids.clamp(min=0)), token_ids.cpu().numpy()
        positions, options = positions[None], dict[str, Any]()
        if self.sight and (shown := list(self.sight.shown_by(keys))):
            features = torch.cat([self._features(x.sha256)[:, self.indices(x.places)] for x in shown], 1)
            features = features[:, self.indices(np.argsort(np.concatenate([x.where for x in shown])))]
            is_image = token_ids < 0
            embeddings = embeddings.masked_scatter(is_image[:, None], features[0].to(embeddings.dtype))
            if self.sight.format.has_axes:
                positions = positions + self.indices(self.sight.axes(keys))[:, None]
            if len(features) > 1:
                options = {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": list(features[1:])}
        elif torch.is_grad_enabled():
            embeddings = embeddings + self._nothing().to(embeddings.dtype)
        output = self.module.get_decoder()(
            inputs_embeds=embeddings[None], position_ids=positions, use_cache=False, pawl_attention=attention, **options
        )
        return output.last_hidden_state.squeeze(0)

    def release_images(self, keeping: Collection[str] = (), backward: bool = False) -> None:
        for sha256 in [sha256 for sha256 in self._encoded if sha256 not in keeping]:
            encoded = self._encoded.pop(sha256)
            if backward and encoded.features.grad is not None:
                encoded.computed.backward(encoded.features.grad)

    def _features(self, sha256: str) -> Tensor:
        encoded = self._encoded.get(sha256)
        if encoded is None or (torch.is_grad_enabled() and not encoded.had_gradients_on):
            computed = self.encode(sha256)
            if computed.requires_grad and self.division.lockstep is not None:
                return computed  # FSDP2 has the tower's weights only during this microbatch's backward pass.
            features = computed.detach().requires_grad_(computed.requires_grad)
            encoded = self._encoded[sha256] = _Encoded(features, computed, torch.is_grad_enabled())
        return encoded.features

    def encode(self, sha256: str) -> Tensor:
        """One at a time, so that an image's features do not depend on which others are there."""
        assert self.sight is not None
        pixels = {name: tensor.to(self.device) for name, tensor in self.sight.pixels(sha256).items()}
        output = self.module.base_model.get_image_features(**pixels, return_dict=True)
        features = torch.stack([x[0] for x in (output.pooler_output, *(output.get("deepstack_features") or ()))])
        if features.shape[1] != (expected := self.sight.footprint(sha256).tokens):
            raise PawlError(f"The model makes {features.shape[1]} tokens of image {sha256}, and Pawl {expected}.")
        return features

    def _nothing(self) -> Tensor:
        """A zero that gives the image's parts a gradient, as every rank must have one for the same weights."""
        idle = [x for name, x in self.module.named_parameters() if x.requires_grad and self.part_of(name) != "language"]
        return sum((x.flatten()[0] * 0 for x in idle), torch.zeros((), device=self.device))

    def _use_attention(self, name: str) -> None:
        self.module.set_attn_implementation({"text_config": name})

    def _require_sharing(self) -> None:
        if self.slow_reason is not None:
            raise InputError(f"model.name: this vision-language model cannot be trained, because {self.slow_reason}")
