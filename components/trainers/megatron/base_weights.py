"""Reading boxes of a Hugging Face model's tensors, and nothing else of its files."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from pawl.components.errors import InputError
from pawl.components.models.files import weight_files

_FUSED = re.compile(r"(.*\.mlp\.experts)\.(gate_up_proj|down_proj)")
_STORED_AS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_MIXTRAL = {"block_sparse_moe": "mlp", "w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class BaseWeights:
    """Under transformers' names in memory, which `shapes` has. In the files each expert has matrices of its own."""

    def __init__(self, folder: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self._folder, self._shapes = folder, shapes
        self._stored: dict[str, tuple[Path, str]] = {}
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (not a dict)
                    name = ".".join(_MIXTRAL.get(word, word) for word in key.split("."))
                    is_of_bare_model = name.startswith(("embed_tokens.", "layers.", "norm."))
                    self._stored[f"model.{name}" if is_of_bare_model else name] = path, key
        if "lm_head.weight" not in shapes and "lm_head.weight" in self._stored:  # Either of a tied pair may be stored.
            self._stored.setdefault("model.embed_tokens.weight", self._stored["lm_head.weight"])

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def read(self, name: str, offset: Sequence[int], size: Sequence[int]) -> Tensor:
        if name in self._stored or not (fused := _FUSED.fullmatch(name)):
            return self._box(name, self._shapes[name], offset, size)
        (first, top, left), (count, rows, columns), kinds = offset, size, _STORED_AS[fused[2]]
        shape = height, _ = self._shapes[name][1] // len(kinds), self._shapes[name][2]
        parts = []
        for expert in range(first, first + count):
            for number, kind in enumerate(kinds):
                start, stop = max(top - number * height, 0), min(top + rows - number * height, height)
                if start < stop:
                    stored = f"{fused[1]}.{expert}.{kind}.weight"
                    parts.append(self._box(stored, shape, (start, left), (stop - start, columns)))
        return torch.cat(parts).view(*size)

    def _box(self, name: str, shape: tuple[int, ...], offset: Sequence[int], size: Sequence[int]) -> Tensor:
        if name not in self._stored:
            raise InputError(f"{self._folder} lacks some of the model's weights, such as {name}")
        path, key = self._stored[name]
        with safe_open(path, "pt") as file:
            whole = file.get_tensor(key)  # A view of the mapped file.
        if whole.shape != shape:
            raise InputError(f"{path}: {key} has the shape {tuple(whole.shape)}, where config.json implies {shape}")
        return whole[tuple(slice(start, start + length) for start, length in zip(offset, size, strict=True))]
