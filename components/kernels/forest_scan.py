"""A recurrent layer over a row whose tokens form trees. Where a tree forks, each branch starts from the same state."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from pawl.components.core.hardware import to_device
from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentState
from pawl.components.kernels.scan import PLAIN, ScanInputs, ScanKernels
from pawl.components.packing.forest import Forest, recent_tokens, schedule


class _Indices(NamedTuple):
    """A schedule on the device. The first three go through all batches in order."""

    windows: Tensor  # Each run's tokens, after those that its convolution reads first.
    steps: Tensor  # Each run's tokens. Padding is the index after the row's last.
    sources: Tensor
    slots: Tensor
    end_windows: Tensor
    end_states: Tensor


class ForestScan:
    """The scan of one forward pass, which every recurrent layer calls. The host never waits for the device."""

    def __init__(self, forest: Forest, kernels: ScanKernels = PLAIN) -> None:
        self._forest, self._kernels, self._schedule = forest, kernels, schedule(forest)
        self._batches = [batch for depth in self._schedule.depths for batch in depth]
        self._indices: dict[int, _Indices] = {}

    def __call__(
        self, layer: RecurrentLayer, inputs: RecurrentInputs, initial: RecurrentState | None = None
    ) -> tuple[Tensor, RecurrentState]:
        """Return the output [tokens, heads, value width], and the state after each of the forest's ends."""
        shape, channels, reach = layer.shape, inputs.channels, layer.shape.taps - 1
        initial = initial or RecurrentState.zeros(shape, 1, channels.dtype, channels.device)
        if reach not in self._indices:
            self._indices[reach] = self._upload(reach, channels.device)
        at, sizes = self._indices[reach], [batch.tokens.shape for batch in self._batches]
        # One gather for all batches, so that the backward pass adds into the row only once.
        table = torch.cat([channels, initial.conv.flatten(0, 1)])
        gates = pad(torch.stack([inputs.time_step, inputs.strength]), (0, 0, 0, 1)).index_select(1, at.steps)
        gathered = zip(
            table.index_select(0, at.windows).split([runs * (reach + width) for runs, width in sizes]),
            gates.split([runs * width for runs, width in sizes], 1),
            at.sources.split([runs for runs, _ in sizes]),
            strict=True,
        )

        outputs, kept = [], [initial.scan]
        for depth in self._schedule.depths:
            finals = []
            for batch, (window, own_gates, sources) in zip(depth, gathered, strict=False):
                window, starts = window.unflatten(0, (len(sources), -1)), kept[-1].index_select(0, sources)
                mixed = self._kernels.convolve(window, layer.conv_weight, layer.conv_bias)
                runs = ScanInputs(*shape.split(mixed), *own_gates.unflatten(1, batch.tokens.shape))
                output, final = self._kernels.scan(layer, runs, starts)
                outputs.append(output.flatten(0, 1))
                finals += [final] if batch.keeps_states else []
            kept += [_joined(finals)] if finals else []
        scan = _joined(kept[1:]).index_select(0, at.end_states) if len(at.end_states) else initial.scan[:0]
        conv = table.index_select(0, at.end_windows).view(len(scan), reach, shape.channels)
        return _joined(outputs).index_select(0, at.slots), RecurrentState(conv, scan)

    def _upload(self, reach: int, device: torch.device) -> _Indices:
        forest, windows, steps = self._forest, [], []
        for batch in self._batches:
            before = recent_tokens(forest, forest.parents[batch.tokens[:, 0]], reach)
            windows.append(np.hstack([before, batch.tokens]).ravel())
            is_real = np.arange(batch.tokens.shape[1]) < batch.lengths[:, None]
            steps.append(np.where(is_real, batch.tokens, len(forest.parents)).ravel())
        parts = [np.concatenate(x) for x in (windows, steps, [batch.sources for batch in self._batches])]
        parts += [self._schedule.slots, recent_tokens(forest, forest.ends, reach).ravel(), self._schedule.ends]
        return _Indices(*to_device(np.concatenate(parts), device, torch.int64).split([len(x) for x in parts]))


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
