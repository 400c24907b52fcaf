"""The tokens that all microbatches of a pass begin with, such as worked examples, computed once for all of them."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from pawl.components.models.attention import LayerRule
from pawl.components.models.language_model import LanguageModel
from pawl.components.models.tree_attention import KeysAndValues, TreeAttention
from pawl.components.packing.tree import build_tree


class Opening:
    """Microbatches attend to `layers`, which collect their gradients. `backward` takes those the rest of the way."""

    def __init__(self, model: LanguageModel, token_ids: np.ndarray) -> None:
        self.token_ids = token_ids
        self._computed: list[Tensor] = []
        self.layers: Sequence[KeysAndValues] = []
        if not len(token_ids):
            return
        tree = build_tree([token_ids])
        attend = TreeAttention(tree, shifts=model.shifts)

        def attend_and_keep(query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
            self._computed += [key, value]
            return attend(query, key, value, rule)

        model.forward_row(model.indices(tree.token_ids), model.indices(attend.positions), attend_and_keep)
        leaves = [x.detach().requires_grad_(x.requires_grad) for x in self._computed]
        self.layers = list(zip(leaves[::2], leaves[1::2], strict=True))

    def backward(self) -> None:
        leaves = (leaf for layer in self.layers for leaf in layer)
        pairs = [(x, leaf.grad) for x, leaf in zip(self._computed, leaves, strict=True) if leaf.grad is not None]
        if pairs:
            torch.autograd.backward([x for x, _ in pairs], [gradient for _, gradient in pairs])
