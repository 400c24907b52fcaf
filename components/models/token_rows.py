"""Trained rows of frozen embeddings, for new tokens. They are stored as peft's trainable tokens.

peft's own layer copies the whole table in every pass. These hooks touch only the rows, and a CUDA graph can hold them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear


class TokenRows(nn.Module):
    """The rows that replace some tokens' in a layer, once for each named adapter. `active` is None for the base."""

    ids: Tensor

    def __init__(self, layer: Any, token_ids: Sequence[int], adapters: Sequence[str]) -> None:
        super().__init__()
        weight, shape = layer.weight, (len(token_ids), layer.weight.shape[1])
        rows = {name: nn.Parameter(weight.new_zeros(shape, dtype=torch.float32)) for name in adapters}
        self.trainable_tokens_delta = nn.ParameterDict(rows)  # Despite peft's name, these are whole rows.
        self.token_ids, self.active = list(token_ids), adapters[0] if adapters else None
        self.register_buffer("ids", torch.tensor(token_ids, device="cpu" if weight.is_meta else weight.device), False)
        layer.add_module("token_adapter", self)
        self.apply_to(layer)

    def apply_to(self, layer: nn.Module) -> None:
        """Use the rows in this layer: their own, or one that is tied to it."""
        layer.register_forward_hook(self._embed if isinstance(layer, nn.Embedding) else self._score)

    def _embed(self, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if self.active is None:
            return output
        is_trained, index = (inputs[0][..., None] == self.ids).max(-1)
        rows = embedding(index, self.trainable_tokens_delta[self.active]).to(output.dtype)
        if (scale := getattr(layer, "embed_scale", None)) is not None:  # Gemma's layer scales what it looks up.
            rows = rows * (scale.to(rows.dtype) if isinstance(scale, Tensor) else scale)
        return torch.where(is_trained[..., None], rows, output)

    def _score(self, layer: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        if self.active is None:
            return output
        rows, bias = self.trainable_tokens_delta[self.active], None if layer.bias is None else layer.bias[self.ids]
        return output.index_copy_(-1, self.ids, linear(inputs[0], rows.to(output.dtype), bias))
