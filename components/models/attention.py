"""Hooks Pawl's attention into stock models, through the interfaces that transformers offers for that.

A forward pass is given an `Attention` as a keyword, and the model hands it down to every layer. No model code is
patched.
"""

from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "pawl"


@dataclass(frozen=True)
class LayerRule:
    """How one layer scores its keys."""

    scale: float
    window: int | None
    softcap: float | None

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        """From [heads, tokens, dim], with fewer heads for key and value, to [tokens, heads, dim]."""


@dataclass(frozen=True)
class _Window:
    """Stands in for a mask. The model routes it to the layers that it means to slide, so no config is parsed."""

    size: int | None


def _describe_mask(*, local_size: int | None = None, use_vmap: bool = False, **_: Any) -> _Window:
    if use_vmap:
        raise NotImplementedError("it has a custom attention mask")
    return _Window(local_size)


@torch.compiler.disable  # Its shapes and its Python differ for every row.
def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Window,
    *,
    pawl_attention: Attention,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    if s_aux is not None:
        raise NotImplementedError("it has attention sinks")
    rule = LayerRule(query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.size, softcap)
    return pawl_attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), rule)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
