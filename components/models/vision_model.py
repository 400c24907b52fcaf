"""The wrapper for a stock vision-language model, whose decoder reads image features among the token embeddings."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText

from pawl.components.config.images import ModelPart
from pawl.components.errors import InputError, PawlError
from pawl.components.images.formats import ImageFormat
from pawl.components.kernels.attention_hook import Attention, LayerRule
from pawl.components.kernels.recurrence import Recurrence
from pawl.components.models.families import family_of
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.loading import StockLoader
from pawl.components.models.precision import as_gradient_leaf


@dataclass(frozen=True, eq=False)
class _Encoded:
    """An encoded image. Rows read `features`, which sums their gradients, and `computed` leads back to the tower."""

    features: Tensor  # [levels, tokens, hidden]. The first level is embeddings; Qwen3-VL adds the rest after layers.
    computed: Tensor
    had_gradients_on: bool


class VisionLanguageModel(LanguageModel):
    """A model that takes keys (see `ImageInputs`) in place of ids. It keeps each image's features until released."""

    loader = StockLoader(AutoModelForImageTextToText, reads_images=True)

    def __init__(self, module: Any) -> None:
        super().__init__(module)
        self._encoded: dict[str, _Encoded] = {}
        self._require_sharing()

    def choose_path(self) -> None:
        super().choose_path()
        self._require_sharing()

    def part_of(self, name: str) -> ModelPart:
        """Return the part of the model that a module or parameter belongs to, given its name."""
        dotted = f"{name}."
        if dotted.startswith(tuple(f"{prefix}." for prefix in self._format.connector)):
            return "connector"
        return "tower" if dotted.startswith(f"{self._format.tower}.") else "language"

    def shifts(self, token_ids: np.ndarray) -> np.ndarray:
        return self.image_inputs.shifts(token_ids) if self.image_inputs else super().shifts(token_ids)

    def lookahead(self, token_ids: np.ndarray, rule: LayerRule) -> np.ndarray:
        if self.image_inputs and self.image_inputs.format.is_two_way(sliding=rule.window is not None):
            return self.image_inputs.rest_of_image(token_ids)
        return super().lookahead(token_ids, rule)

    def forward_row(
        self, token_ids: Tensor, positions: Tensor, attention: Attention, recurrence: Recurrence | None = None
    ) -> Tensor:
        decoder, text_ids = self.module.get_decoder(), self._format.text_ids(self.module.config, token_ids)
        embeddings, keys = self.module.get_input_embeddings()(text_ids), token_ids.cpu().numpy()
        positions, options = positions[None], self._format.decoder_keywords(decoder, text_ids)
        if self.image_inputs and (spans := list(self.image_inputs.spans_of(keys))):
            features = torch.cat([self._features(x.sha256)[:, self.indices(x.offsets)] for x in spans], 1)
            features = features[:, self.indices(np.argsort(np.concatenate([x.where for x in spans])))]
            is_image = token_ids < 0
            embeddings = embeddings.masked_scatter(is_image[:, None], features[0].to(embeddings.dtype))
            if self.image_inputs.format.has_axes:
                positions = positions + self.indices(self.image_inputs.axes(keys))[:, None]
            if len(features) > 1:
                options |= {"visual_pos_masks": is_image[None], "deepstack_visual_embeds": list(features[1:])}
        elif torch.is_grad_enabled():
            embeddings = embeddings + self._zero_from_vision_weights().to(embeddings.dtype)
        options |= self.mixing_keywords(token_ids, attention, recurrence)
        return decoder(inputs_embeds=embeddings[None], position_ids=positions, **options).last_hidden_state.squeeze(0)

    def release_images(self, keeping: Collection[str] = (), backward: bool = False) -> None:
        for sha256 in [sha256 for sha256 in self._encoded if sha256 not in keeping]:
            encoded = self._encoded.pop(sha256)
            if backward and encoded.features.grad is not None:
                encoded.computed.backward(encoded.features.grad)

    def _features(self, sha256: str) -> Tensor:
        encoded = self._encoded.get(sha256)
        if encoded is None or (torch.is_grad_enabled() and not encoded.had_gradients_on):
            computed = self.encode(sha256)
            if computed.requires_grad and self.parallel_groups.lockstep is not None:
                return computed  # FSDP2 has the tower's weights only during this microbatch's backward pass.
            encoded = self._encoded[sha256] = _Encoded(as_gradient_leaf(computed), computed, torch.is_grad_enabled())
        return encoded.features

    def encode(self, sha256: str) -> Tensor:
        """Return one image's features. Images are never batched, so that features do not depend on other images."""
        assert self.image_inputs is not None
        pixels = {name: tensor.to(self.device) for name, tensor in self.image_inputs.pixels(sha256).items()}
        output = self.module.base_model.get_image_features(**pixels, return_dict=True)
        features = torch.stack([x[0] for x in (output.pooler_output, *(output.get("deepstack_features") or ()))])
        if features.shape[1] != (expected := self.image_inputs.footprint(sha256).tokens):
            raise PawlError(f"The model makes {features.shape[1]} tokens of image {sha256}; Pawl expects {expected}.")
        return features

    def _zero_from_vision_weights(self) -> Tensor:
        """Return a zero that gives the tower and connector a gradient, since all ranks must reduce the same weights."""
        idle = [x for name, x in self.module.named_parameters() if x.requires_grad and self.part_of(name) != "language"]
        return sum((x.flatten()[0] * 0 for x in idle), torch.zeros((), device=self.device))

    @property
    def _format(self) -> type[ImageFormat]:
        image_format = family_of(self.module.config.model_type).image_format
        assert image_format is not None
        return image_format

    def use_attention(self, name: str) -> None:
        self.module.set_attn_implementation({"text_config": name})

    def _require_sharing(self) -> None:
        if self.slow_reason is not None:
            raise InputError(f"this vision-language model cannot be trained: {self.slow_reason}", key="model.name")
