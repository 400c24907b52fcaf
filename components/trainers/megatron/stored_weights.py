"""The reading of boxes of a model's stored weights, under the names that transformers gives them in memory."""

import re
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from pawl.components.errors import InputError
from pawl.components.models.named_weights import weight_slots
from pawl.components.models.shards import box
from pawl.components.models.weight_files import stored_tensors

_EXPERT = re.compile(r"\.experts\.(\d+)\.")


class StoredWeights:
    """A reader for the untouched `stock` model, which touches only the stored tensors that it is asked for.

    The files may hold each expert's matrices apart, where the model has one tensor for all of a layer's experts.
    """

    def __init__(self, folder: Path, stock: Any) -> None:
        self._folder, slots = folder, weight_slots(stock)
        self._shapes = {name: tuple(slot.tensor.shape) for name, slot in slots.items()}
        self._keys: dict[str, str] = {}
        self._experts: dict[str, dict[tuple[int, int], str]] = {}  # Keys by expert, and by place in its matrix.
        self._parts: dict[str, int] = {}  # How many stored matrices make one expert's.
        mapping = get_model_conversion_mapping(stock)
        renamings = [x for x in mapping if isinstance(x, WeightRenaming)]
        merges = [x for x in mapping if isinstance(x, WeightConverter)]
        siblings = {pattern: merge.source_patterns for merge in merges for pattern in merge.source_patterns}
        # Either of a tied pair will do.
        slot_of = {alias: name for name, slot in slots.items() for alias in slot.names}
        for key in self._tensors:
            name, pattern = rename_source_key(key, renamings, merges, stock.base_model_prefix, slot_of)
            if pattern is not None and (expert := _EXPERT.search(key)):
                self._experts.setdefault(name, {})[int(expert[1]), siblings[pattern].index(pattern)] = key
                self._parts[name] = len(siblings[pattern])
            elif slot := slot_of.get(name, slot_of.get(key)):
                self._keys[slot] = key

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        return stored_tensors(self._folder)

    @cached_property
    def _matrix(self) -> Callable[[str], Tensor]:
        """A quantised matrix is decoded whole, and attention reads three in turn for each head, so three are kept."""
        tensors = self._tensors
        return lru_cache(3)(lambda key: tensors[key][...])

    def close(self) -> None:
        """Unmap the files until the next read, since the pages that were read count as this process's memory."""
        for name in ("_tensors", "_matrix"):
            vars(self).pop(name, None)

    def __contains__(self, name: str) -> bool:
        return name in self._keys or name in self._experts

    def read(self, name: str, offset: Sequence[int], size: Sequence[int]) -> Tensor:
        if name not in self._experts:
            return self._box(name, self._keys.get(name), self._shapes[name], offset, size)
        (first, top, left), (count, rows, columns), parts = offset, size, []
        shape = height, _ = self._shapes[name][1] // self._parts[name], self._shapes[name][2]
        for expert in range(first, first + count):
            for part in range(self._parts[name]):
                start, stop = max(top - part * height, 0), min(top + rows - part * height, height)
                if start < stop:
                    what, key = f"expert {expert} of {name}", self._experts[name].get((expert, part))
                    parts.append(self._box(what, key, shape, (start, left), (stop - start, columns)))
        return torch.cat(parts).view(*size)

    def _box(
        self, what: str, key: str | None, shape: tuple[int, ...], offset: Sequence[int], size: Sequence[int]
    ) -> Tensor:
        if key is None:
            raise InputError(f"{self._folder} lacks some of the model's weights, such as {what}")
        if (found := tuple(self._tensors[key].shape)) != shape:
            raise InputError(f"{self._folder}: {key} has the shape {found}, where config.json implies {shape}")
        return (self._matrix(key) if len(shape) == 2 else self._tensors[key])[box(offset, size)]
