"""The image formats of Gemma 3 and Gemma 4, which give each image one run of tokens between two others."""

from importlib import import_module
from typing import Any

from PIL import Image

from pawl.components.images.formats import Footprint, ImageFormat, Spell


class Gemma3Format(ImageFormat):
    """A format that squeezes every image into one square. An image's tokens see each other in every layer."""

    processor_name = "Gemma3ImageProcessorPil"
    options = ("resample", "image_mean", "image_std")
    tower, connector, is_optional = "model.vision_tower", ("model.multi_modal_projector",), True

    @property
    def mark_id(self) -> int:
        return self._config.boi_token_id

    def is_two_way(self, sliding: bool) -> bool:
        return True

    def pixels(self, image: Image.Image) -> dict[str, Any]:
        # transformers' processor too switches the extra crops off, whatever the image processor's settings say.
        return {"pixel_values": self._processor([image], do_pan_and_scan=False, return_tensors="pt")["pixel_values"]}

    def text(self, footprint: Footprint, spell: Spell) -> str:
        run = spell(self.token_id) * footprint.length
        return f"\n\n{spell(self.mark_id)}{run}{spell(self._config.eoi_token_id)}\n\n"

    def _footprint(self, width: int, height: int) -> Footprint:
        return Footprint(1, self._config.mm_tokens_per_image, (1, self._config.mm_tokens_per_image))


class Gemma4Format(ImageFormat):
    """A format that scales an image to a budget of tokens, and keeps its shape."""

    processor_name = "Gemma4ImageProcessorPil"
    options = ("max_soft_tokens", "resample")
    tower, connector, is_optional = "model.vision_tower", ("model.embed_vision",), True
    unused = ("model.audio_tower", "model.embed_audio")

    def is_two_way(self, sliding: bool) -> bool:
        return sliding and self._config.text_config.use_bidirectional_attention == "vision"

    def pixels(self, image: Image.Image) -> dict[str, Any]:
        found = super().pixels(image)
        return {name: found[name] for name in ("pixel_values", "image_position_ids")}

    def text(self, footprint: Footprint, spell: Spell) -> str:
        run = spell(self.token_id) * footprint.length
        return f"{spell(self._config.boi_token_id)}{run}{spell(self._config.eoi_token_id)}"

    @staticmethod
    def text_ids(config: Any, token_ids: Any) -> Any:
        is_placeholder = token_ids < 0
        for token_id in filter(None, (config.image_token_id, config.video_token_id, config.audio_token_id)):
            is_placeholder = is_placeholder | (token_ids == token_id)  # The stock model reads even a lone one as this.
        return token_ids.masked_fill(is_placeholder, config.text_config.pad_token_id)

    @staticmethod
    def decoder_keywords(decoder: Any, text_ids: Any) -> dict[str, Any]:
        has_table = hasattr(decoder, "embed_tokens_per_layer")
        return {"per_layer_inputs": decoder.get_per_layer_inputs(text_ids[None])} if has_table else {}

    def _footprint(self, width: int, height: int) -> Footprint:
        processor = self._processor
        patch, pooling = processor.patch_size, processor.pooling_kernel_size
        if processor.do_resize:
            resized = import_module(type(processor).__module__).get_aspect_ratio_preserving_size
            height, width = resized(height, width, patch, processor.max_soft_tokens * pooling**2, pooling)
        rows, columns = height // (patch * pooling), width // (patch * pooling)
        return Footprint(1, rows * columns, (rows, columns))


class Gemma4UnifiedFormat(Gemma4Format):
    """Gemma 4's format for a model with no encoder, in which each token is one large patch of raw pixels.

    transformers' processor for it needs torchvision. Gemma 4's gives the same patches if it is told to pool nothing.
    """

    tower, connector = "model.embed_vision", ("model.embed_vision.multimodal_embedder",)

    def _open_processor(self, settings: dict[str, Any]) -> Any:
        self._stored = settings
        usual = super()._open_processor(settings)
        side = usual.patch_size * usual.pooling_kernel_size
        return super()._open_processor(settings | {"patch_size": side, "pooling_kernel_size": 1})

    def _settings(self) -> dict[str, Any]:
        return self._stored
