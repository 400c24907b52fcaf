"""The prefix that all of a pass's microbatches share."""

import numpy as np
import torch
from torch import Tensor

from pawl.components.kernels.attention_hook import LayerRule
from pawl.components.kernels.forest_scan import ForestScan
from pawl.components.kernels.recurrence import RecurrentInputs, RecurrentLayer, RecurrentState
from pawl.components.kernels.tree_attention import KeysAndValues, TreeAttention
from pawl.components.models.language_model import LanguageModel, Prefix
from pawl.components.models.precision import as_gradient_leaf
from pawl.components.packing.forest import Forest
from pawl.components.packing.tree import build_tree


class SharedPrefix:
    """The tokens that all microbatches begin with, such as worked examples, computed once.

    Microbatches continue from the keys, values and states in `layers`, and `backward` then propagates their gradients.
    """

    def __init__(self, model: LanguageModel, token_ids: np.ndarray) -> None:
        self.token_ids = token_ids
        self._leaves: list[tuple[Tensor, Tensor]] = []  # Each computed tensor, and what microbatches read in its place.
        self.layers = self._compute(model) if len(token_ids) else Prefix()

    def backward(self) -> None:
        pairs = [(computed, leaf.grad) for computed, leaf in self._leaves if leaf.grad is not None]
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [gradient for _, gradient in pairs])

    def _compute(self, model: LanguageModel) -> Prefix:
        tree, kernels = build_tree([self.token_ids]), model.pass_kernels
        attend = TreeAttention(tree, shifts=model.shifts, kernel=kernels.attention, lookahead=model.lookahead)
        scan = ForestScan(Forest.of_runs([len(self.token_ids)]), kernels.scan)
        keys_and_values, states = list[KeysAndValues](), list[RecurrentState]()

        def attend_and_keep(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            keys_and_values.append((self._leaf(key), self._leaf(value)))
            return attend(query, key, value, rule)

        def scan_and_keep(layer: RecurrentLayer, inputs: RecurrentInputs) -> Tensor:
            output, state = scan(layer, inputs)
            states.append(RecurrentState(self._leaf(state.conv), self._leaf(state.scan)))
            return output

        token_ids, positions = model.indices(tree.token_ids), model.indices(attend.positions)
        model.forward_row(token_ids, positions, attend_and_keep, scan_and_keep)
        return Prefix(keys_and_values, states)

    def _leaf(self, computed: Tensor) -> Tensor:
        self._leaves.append((computed, leaf := as_gradient_leaf(computed)))
        return leaf
