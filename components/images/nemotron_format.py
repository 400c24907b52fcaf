"""The image format of Nemotron Omni, whose RADIO tower reads an image at about its own resolution."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from pawl.components.images.formats import Footprint, ImageFormat, Spell

_CLIP_MEAN, _CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_SPARE_TOKENS = 4  # The processor leaves this many of `max_model_len` to text.


class _Patching(NamedTuple):
    """The settings that decide how an image is cut into patches."""

    patch: int  # The side of a patch, in pixels.
    merge: int  # The side of the square of patches that becomes one token.
    fewest: int
    most: int
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the rows and columns of patches: the image's own, scaled into the limits and rounded to tokens."""
        sides = [round(side / self.patch + 0.5) for side in (height, width)]
        shrink = min(math.sqrt(self.most / math.prod(sides)), 1.0)
        sides = [math.floor(shrink * side) for side in sides]
        if not all(sides):
            raise ValueError("an image is too narrow for the model")
        if math.prod(sides) < self.fewest < self.most:
            grow = math.sqrt(self.fewest / math.prod(sides))
            sides = [math.ceil(grow * side) for side in sides]
        for axis in (0, 1):
            larger = sides[axis] + -sides[axis] % self.merge
            if larger > sides[axis]:
                fits = larger * sides[1 - axis] <= self.most
                sides[axis] = larger if fits else max(self.merge, larger - self.merge)
        return sides[0], sides[1]


class NemotronOmniFormat(ImageFormat):
    """A format that gives each image one run of tokens. transformers' processor for it needs torchvision."""

    options = ("min_num_patches", "max_num_patches")
    tower, connector = "vision_model", ("multi_modal_projector", "vision_final_layernorm")
    unused = ("audio_tower", "embed_audio", "vision_model.embeddings.video_patch_projection")

    @staticmethod
    def adapt(module: Any, stored_names: Iterable[str]) -> None:
        from torch.nn import Identity

        tower, language = module.vision_model, module.language_model
        module.get_decoder, module.get_output_embeddings = language.get_decoder, language.get_output_embeddings
        # The model would cast the pixels to the type in which it was built, which a sharded one does not compute in.
        tower.config.dtype = None
        tower.embeddings.patch_projection.register_forward_pre_hook(lambda layer, x: x[0].to(layer.weight.dtype))
        # transformers adds tensors that the releases lack, and that no engine would load if they were trained.
        tower.register_buffer("summary_idxs", tower.summary_idxs, persistent=False)
        if tower.config.layerscale_value == 1 and not any("layer_scale" in name for name in stored_names):
            for layer in tower.encoder.layer:
                layer.layer_scale1, layer.layer_scale2 = Identity(), Identity()

    def pixels(self, image: Image.Image) -> dict[str, Any]:
        import torch

        patching = self._processor
        (rows, columns), patch = patching.grid(*image.size), patching.patch
        values = torch.from_numpy(np.array(image.convert("RGB"))).permute(2, 0, 1)[None].float()
        if (size := (rows * patch, columns * patch)) != values.shape[2:]:
            values = torch.nn.functional.interpolate(values, size, mode="bicubic", antialias=True)
        mean, std = (255 * torch.tensor(x)[:, None, None] for x in (patching.mean, patching.std))
        patches = ((values[0] - mean) / std).reshape(3, rows, patch, columns, patch).permute(1, 3, 0, 2, 4)
        return {"pixel_values": patches.reshape(rows * columns, -1), "image_grid_hw": torch.tensor([[rows, columns]])}

    def text(self, footprint: Footprint, spell: Spell) -> str:
        return f"<img>{spell(self.token_id) * footprint.length}</img>"

    def _footprint(self, width: int, height: int) -> Footprint:
        rows, columns = (side // self._processor.merge for side in self._processor.grid(width, height))
        return Footprint(1, rows * columns, (rows, columns))

    def _open_processor(self, settings: dict[str, Any]) -> _Patching:
        self._stored = settings
        merge, fewest = round(1 / settings.get("downsample_ratio", 0.5)), settings.get("min_num_patches", 1024)
        room = (settings.get("max_model_len", 16384) - _SPARE_TOKENS) * merge**2
        most = max(min(room, settings.get("max_num_patches", 13312) or room), fewest)
        mean = settings.get("image_mean") or settings.get("norm_mean") or _CLIP_MEAN
        std = settings.get("image_std") or settings.get("norm_std") or _CLIP_STD
        return _Patching(settings.get("patch_size", 16), merge, fewest, most, tuple(mean), tuple(std))

    def _settings(self) -> dict[str, Any]:
        return self._stored
