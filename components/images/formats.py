"""The image formats: how a model turns an image into pixels and tokens. Each model family names its format.

transformers' own processors are not used, as they need torchvision for video. Its PIL image processors do not.
"""

import json
import math
import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from pawl.components.core.files import digest_of
from pawl.components.errors import InputError, RowError, brief

_KEY = "model.vision.processor"
_OPTIONS = ("size", "resample", "do_resize", "image_mean", "image_std")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")

Spell = Callable[[int], str]  # Gives the text of a token id.


@dataclass(frozen=True)
class Footprint:
    """The placeholder tokens of one image: `runs` runs of `length` tokens each, with other tokens between the runs."""

    runs: int
    length: int
    grid: tuple[int, int]  # Rows and columns: of tiles, or of the tokens of a single run.

    @property
    def tokens(self) -> int:
        return self.runs * self.length


class ImageFormat(ABC):
    """The way in which a model reads images. It wraps the model's image processor, with the recipe's `changes`."""

    processor_name: ClassVar[str]  # The image processor's class in transformers.
    options: ClassVar[tuple[str, ...]]  # The processor's settings that a recipe may change.
    tower: ClassVar[str]  # The name of the vision tower's module.
    connector: ClassVar[tuple[str, ...]]  # The names of the modules between the tower and the language model.
    unused: ClassVar[tuple[str, ...]] = ()  # The names of the modules that only audio or video passes through.
    has_axes: ClassVar[bool] = False  # Whether a token's position has three axes: time, row and column.
    is_optional: ClassVar[bool] = False  # Whether a run without images takes the model for a language model.

    def __init__(self, folder: Path, config: Any, changes: dict[str, Any]) -> None:
        from transformers import ImageProcessingMixin

        self.token_id: int = config.image_token_id
        self._config = config
        if unknown := [name for name in changes if name not in self.options]:
            key = f"{_KEY}.{unknown[0]}"
            raise InputError(f"for {config.model_type} the keys are {', '.join(self.options)}", key=key)
        try:
            stored = ImageProcessingMixin.get_image_processor_dict(folder, local_files_only=True)[0]
        except (OSError, ValueError) as error:
            raise InputError(f"{folder} has no image processor settings ({brief(error)})", key="model.name") from None
        if "size" in changes:  # The stored limits would override a new size.
            stored = {name: value for name, value in stored.items() if name not in ("min_pixels", "max_pixels")}
        try:
            self._processor = self._open_processor(stored | changes)
            if changes:
                self.footprint(224, 224)
                self.pixels(Image.new("RGB", (224, 224)))
        except Exception as error:  # transformers raises many exception types for an unsuitable value.
            key = _KEY if changes else "model.name"
            raise InputError(f"the image processor cannot read an image ({brief(error)})", key=key) from None

    @staticmethod  # noqa: B027 (most models need nothing)
    def adapt(module: Any, stored_names: Iterable[str]) -> None:
        """Make a stock model behave as transformers' others do. `stored_names` name the tensors in its files."""

    @property
    def mark_id(self) -> int:
        """The token that a chat template writes once for each image."""
        return self.token_id

    @property
    def looks_ahead(self) -> bool:
        """Whether an image's tokens see each other both ways in any layer."""
        return self.is_two_way(sliding=True) or self.is_two_way(sliding=False)

    def is_two_way(self, sliding: bool) -> bool:
        """Return whether an image's tokens see each other both ways in the layers with a sliding window, or without."""
        return False

    @staticmethod
    def text_ids(config: Any, token_ids: Any) -> Any:
        """Return the tensor of ids that the decoder embeds for a tensor of keys. An image's tokens get a stand-in."""
        return token_ids.clamp(min=0)

    @staticmethod
    def decoder_keywords(decoder: Any, text_ids: Any) -> dict[str, Any]:
        """Return what the decoder computes from the ids by itself, and so must be given along with embeddings."""
        return {}

    @property
    def digest(self) -> str:
        settings = self._settings()
        return digest_of({name: settings.get(name) for name in self.options})

    def footprint(self, width: int, height: int) -> Footprint:
        """Return the tokens of an image of this size. Raise `ValueError` if the model cannot read such an image."""
        found = self._footprint(width, height)
        if found.length < 2:  # A lone placeholder would be mistaken for one that the model has sampled.
            raise RowError(f"an image of {width} x {height} would have a single token; see {_KEY}")
        return found

    def pixels(self, image: Image.Image) -> dict[str, Any]:
        """Return the arguments of the model's `get_image_features` for one image."""
        return dict(self._processor(images=[image], return_tensors="pt"))

    def save(self, source: Path, folder: Path) -> None:
        """Write the files that make transformers' processor treat images as they were treated in training."""
        copy_processor_files(source, folder)
        path, settings = source / "processor_config.json", self._settings()
        whole = (json.loads(path.read_text()) if path.exists() else {}) | self._processor_settings()
        (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))
        (folder / path.name).write_text(json.dumps(whole | {"image_processor": settings}, indent=2))

    @abstractmethod
    def text(self, footprint: Footprint, spell: Spell) -> str:
        """Return the text that replaces the mark that a chat template writes for an image."""

    @abstractmethod
    def _footprint(self, width: int, height: int) -> Footprint: ...

    def _open_processor(self, settings: dict[str, Any]) -> Any:
        return getattr(import_module("transformers"), self.processor_name).from_dict(settings)

    def _processor_settings(self) -> dict[str, Any]:
        return {}

    def _settings(self) -> dict[str, Any]:
        return json.loads(self._processor.to_json_string())


def copy_processor_files(source: Path, folder: Path) -> None:
    """Copy the settings of a release's processors of images, video and audio, if it has any."""
    for file in filter(Path.is_file, (source / name for name in _PROCESSOR_FILES)):
        shutil.copyfile(file, folder / file.name)


class Idefics3Format(ImageFormat):
    """A format that cuts an image into square tiles, and adds the whole image as one more tile."""

    processor_name = "Idefics3ImageProcessorPil"
    options = (*_OPTIONS, "do_image_splitting", "max_image_size")
    tower, connector = "model.vision_model", ("model.connector",)

    def text(self, footprint: Footprint, spell: Spell) -> str:
        (rows, columns), edge = footprint.grid, "<fake_token_around_image>"
        run = spell(self.token_id) * footprint.length
        lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{run}" for x in range(columns)) for y in range(rows)]
        whole = f"{edge}<global-img>{run}{edge}"
        return "\n".join([*lines, "", whole]) if lines else whole

    def _footprint(self, width: int, height: int) -> Footprint:
        processor, rows, columns = self._processor, 1, 1
        size, tile = processor.size, processor.max_image_size["longest_edge"]
        if processor.do_image_splitting:  # The processor's `get_number_of_image_patches` is wrong for some sizes.
            if processor.do_resize and size.longest_edge:
                resized = import_module(type(processor).__module__).get_resize_output_image_size
                height, width = resized(np.empty((0, height, width)), size.longest_edge)
            elif processor.do_resize:
                height, width = size.height, size.width
            ratio, most = width / height, math.ceil(max(width, height) / tile)
            fewest = math.ceil(int(most * tile / ratio if width >= height else most * tile * ratio) / tile)
            rows, columns = (fewest, most) if width >= height else (most, fewest)
            if not fewest:
                raise RowError("an image is too narrow for the model")
        grid = (rows, columns) if rows * columns > 1 else (0, 0)
        return Footprint(grid[0] * grid[1] + 1, self._tile_tokens, grid)

    @property
    def _tile_tokens(self) -> int:
        unit = self._config.vision_config.patch_size * self._config.scale_factor
        side, rest = divmod(self._processor.max_image_size["longest_edge"], unit)
        if rest:
            raise RowError(f"max_image_size.longest_edge must be a multiple of {unit}")
        return side * side

    def _processor_settings(self) -> dict[str, Any]:
        return {"image_seq_len": self._tile_tokens}


class SmolVlmFormat(Idefics3Format):
    processor_name = "SmolVLMImageProcessorPil"


class QwenFormat(ImageFormat):
    """A format that gives each image one run of tokens, which lie on a grid."""

    processor_name = "Qwen2VLImageProcessorPil"
    options = ("size", "min_pixels", "max_pixels", "resample", "image_mean", "image_std")
    tower, connector, has_axes = "model.visual", ("model.visual.merger", "model.visual.deepstack_merger_list"), True

    def text(self, footprint: Footprint, spell: Spell) -> str:
        return spell(self.token_id) * footprint.length

    def _footprint(self, width: int, height: int) -> Footprint:
        processor = self._processor
        unit, size = processor.patch_size * processor.merge_size, processor.size
        resize = import_module(type(processor).__module__).smart_resize
        rows, columns = (side // unit for side in resize(height, width, unit, size.shortest_edge, size.longest_edge))
        return Footprint(1, rows * columns, (rows, columns))


class Qwen35Format(QwenFormat):
    is_optional = True
