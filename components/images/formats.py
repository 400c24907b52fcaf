"""How each family of models turns an image into pixels and tokens.

transformers' own processors are not used, as they need torchvision for video. Its PIL image processors do not.
"""

import json
import math
import shutil
from abc import ABC, abstractmethod
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import Image

from pawl.components.errors import InputError, brief
from pawl.components.storage.files import digest_of

_KEY = "model.vision.processor"
_OPTIONS = ("size", "resample", "do_resize", "image_mean", "image_std")


@dataclass(frozen=True)
class Footprint:
    """An image's placeholders: `runs` of `length` each, with other tokens between the runs."""

    runs: int
    length: int
    grid: tuple[int, int]  # Rows and columns: of tiles, or of the tokens of a single run.

    @property
    def tokens(self) -> int:
        return self.runs * self.length


class ImageFormat(ABC):
    processor_name: ClassVar[str]
    options: ClassVar[tuple[str, ...]]
    tower: ClassVar[str]  # Beginnings of the names of modules.
    connector: ClassVar[tuple[str, ...]]
    has_axes: ClassVar[bool]  # Whether a position is a time, a row and a column.

    def __init__(self, folder: Path, config: Any, changes: dict[str, Any]) -> None:
        import transformers

        self.token_id: int = config.image_token_id
        self._config = config
        if unknown := [name for name in changes if name not in self.options]:
            raise InputError(f"{_KEY}.{unknown[0]}: for {config.model_type} the keys are {', '.join(self.options)}")
        kind = getattr(transformers, self.processor_name)
        try:
            stored = kind.get_image_processor_dict(folder, local_files_only=True)[0]
        except (OSError, ValueError) as error:
            raise InputError(f"model.name: {folder} has no settings of an image processor ({brief(error)})") from None
        if "size" in changes:  # These would win over it.
            stored = {name: value for name, value in stored.items() if name not in ("min_pixels", "max_pixels")}
        try:
            self._processor = kind.from_dict(stored | changes)
            if changes:
                self.footprint(224, 224)
                self.pixels(Image.new("RGB", (224, 224)))
        except Exception as error:  # transformers raises many types for one fault: a value does not suit it.
            raise InputError(f"{_KEY if changes else 'model.name'}: it cannot read an image ({brief(error)})") from None

    @property
    def digest(self) -> str:
        settings = self._settings()
        return digest_of({name: settings.get(name) for name in self.options})

    def footprint(self, width: int, height: int) -> Footprint:
        """Faults are `ValueError`s."""
        found = self._footprint(width, height)
        if found.length < 2:  # A lone placeholder is one that the model has sampled.
            raise ValueError(f"an image of {width} x {height} would have a single token; see {_KEY}")
        return found

    def pixels(self, image: Image.Image) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`."""
        return dict(self._processor(images=[image], return_tensors="pt"))

    def save(self, source: Path, folder: Path) -> None:
        """The files with which transformers' own processor treats images as they were in training."""
        for file in source.glob("video_preprocessor_config.json"):
            shutil.copyfile(file, folder / file.name)
        path, settings = source / "processor_config.json", self._settings()
        whole = (json.loads(path.read_text()) if path.exists() else {}) | self._processor_settings()
        (folder / "preprocessor_config.json").write_text(json.dumps(settings, indent=2))
        (folder / path.name).write_text(json.dumps(whole | {"image_processor": settings}, indent=2))

    @abstractmethod
    def text(self, footprint: Footprint, placeholder: str) -> str:
        """What takes the place of the one placeholder that a chat template writes."""

    @abstractmethod
    def _footprint(self, width: int, height: int) -> Footprint: ...

    def _processor_settings(self) -> dict[str, Any]:
        return {}

    def _settings(self) -> dict[str, Any]:
        return json.loads(self._processor.to_json_string())


class Idefics3Format(ImageFormat):
    """Square tiles, and then the whole image as one more."""

    processor_name = "Idefics3ImageProcessorPil"
    options = (*_OPTIONS, "do_image_splitting", "max_image_size")
    tower, connector, has_axes = "model.vision_model", ("model.connector",), False

    def text(self, footprint: Footprint, placeholder: str) -> str:
        (rows, columns), edge, run = footprint.grid, "<fake_token_around_image>", placeholder * footprint.length
        lines = ["".join(f"{edge}<row_{y + 1}_col_{x + 1}>{run}" for x in range(columns)) for y in range(rows)]
        return "\n".join([*lines, *[""] * bool(lines), f"{edge}<global-img>{run}{edge}"])

    def _footprint(self, width: int, height: int) -> Footprint:
        processor, rows, columns = self._processor, 1, 1
        size, tile = processor.size, processor.max_image_size["longest_edge"]
        if processor.do_image_splitting:  # Its own `get_number_of_image_patches` is wrong for some sizes.
            if processor.do_resize and size.longest_edge:
                resized = import_module(type(processor).__module__).get_resize_output_image_size
                height, width = resized(np.empty((0, height, width)), size.longest_edge)
            elif processor.do_resize:
                height, width = size.height, size.width
            ratio, most = width / height, math.ceil(max(width, height) / tile)
            fewest = math.ceil(int(most * tile / ratio if width >= height else most * tile * ratio) / tile)
            rows, columns = (fewest, most) if width >= height else (most, fewest)
            if not fewest:
                raise ValueError("an image is too narrow for the model")
        grid = (rows, columns) if rows * columns > 1 else (0, 0)
        return Footprint(grid[0] * grid[1] + 1, self._tile_tokens, grid)

    @property
    def _tile_tokens(self) -> int:
        unit = self._config.vision_config.patch_size * self._config.scale_factor
        side, rest = divmod(self._processor.max_image_size["longest_edge"], unit)
        if rest:
            raise ValueError(f"max_image_size.longest_edge must be a multiple of {unit}")
        return side * side

    def _processor_settings(self) -> dict[str, Any]:
        return {"image_seq_len": self._tile_tokens}


class SmolVlmFormat(Idefics3Format):
    processor_name = "SmolVLMImageProcessorPil"


class QwenFormat(ImageFormat):
    """One run of tokens that lie on a grid."""

    processor_name = "Qwen2VLImageProcessorPil"
    options = ("size", "min_pixels", "max_pixels", "resample", "image_mean", "image_std")
    tower, connector, has_axes = "model.visual", ("model.visual.merger", "model.visual.deepstack_merger_list"), True

    def text(self, footprint: Footprint, placeholder: str) -> str:
        return placeholder * footprint.length

    def _footprint(self, width: int, height: int) -> Footprint:
        processor = self._processor
        unit, size = processor.patch_size * processor.merge_size, processor.size
        resize = import_module(type(processor).__module__).smart_resize
        rows, columns = (side // unit for side in resize(height, width, unit, size.shortest_edge, size.longest_edge))
        return Footprint(1, rows * columns, (rows, columns))


FORMATS: dict[str, type[ImageFormat]] = {
    "idefics3": Idefics3Format,
    "smolvlm": SmolVlmFormat,
    **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl"), QwenFormat),
}


def reads_images(folder: Path) -> bool:
    """Whether the model in this folder is of one of those families."""
    try:
        return json.loads((folder / "config.json").read_bytes())["model_type"] in FORMATS
    except (OSError, ValueError, LookupError, TypeError):
        return False
