"""How a decoder runs a model's recurrent layers: scans for prompts and later turns, and steps for sampled tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from pawl.components.config.engine import SpeculationSettings
from pawl.components.core.hardware import to_device
from pawl.components.engines.native import state_cache
from pawl.components.engines.native.recurrent_step import RecurrentStep, choose_step
from pawl.components.engines.native.state_cache import StateCache, state_in_row
from pawl.components.kernels.admission import Kernels, choose_scan_kernels
from pawl.components.kernels.forest_scan import ForestScan
from pawl.components.kernels.recurrence import (
    Recurrence,
    RecurrentInputs,
    RecurrentLayer,
    RecurrentShape,
    RecurrentState,
)
from pawl.components.kernels.scan import ScanKernels
from pawl.components.packing.forest import Forest
from pawl.components.packing.tree import TokenTree


class PromptScan:
    """The recurrence of a pass over a tree of prompts, which keeps the state that each prompt ends in."""

    def __init__(self, tree: TokenTree, kernels: ScanKernels) -> None:
        self._scan = ForestScan(Forest.of_tree(tree, ends=[path[-1] for path in tree.paths]), kernels)
        self._finals: list[RecurrentState] = []

    def __call__(self, layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
        output, final = self._scan(layer, inputs)
        self._finals.append(final)
        return output

    def state_of(self, prompt: int) -> RecurrentState:
        """Return a copy of a prompt's state, with a row for each layer."""
        return state_in_row(self._finals, prompt)


@dataclass(frozen=True)
class RecurrentLayers:
    """A state cache, and the kernels that read and advance it."""

    cache: StateCache
    step: RecurrentStep
    scan_kernels: ScanKernels

    def over_prompts(self, tree: TokenTree) -> PromptScan:
        return PromptScan(tree, self.scan_kernels)

    def over_runs(self, slots: np.ndarray, counts: np.ndarray) -> Recurrence:
        """Return the recurrence of a pass that appends `counts` tokens to the slots for good. A count may be 0."""
        slots, scan = slots[counts > 0], ForestScan(Forest.of_runs(counts[counts > 0]), self.scan_kernels)
        self.cache.fold(slots)
        rows = to_device(slots, self.cache.device)

        def append(layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
            stored = self.cache.folded(layer.index)
            output, final = scan(layer, inputs, RecurrentState(*(part[rows] for part in stored)))
            for part, new in zip(stored, final, strict=True):
                part.index_copy_(0, rows, new)
            return output

        return append


def choose_recurrence(
    kernels: Kernels,
    shapes: Sequence[RecurrentShape],
    device: torch.device,
    speculation: SpeculationSettings | None = None,
) -> RecurrentLayers | None:
    """Choose the kernels for a model whose recurrent layers have `shapes`. Return None if it has no such layers."""
    if not shapes:
        return None
    cache = StateCache(shapes, state_cache.most_recent(speculation))
    return RecurrentLayers(cache, choose_step(kernels, cache, device), choose_scan_kernels(kernels, shapes, device))
