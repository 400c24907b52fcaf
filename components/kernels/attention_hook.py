"""The hook that puts Pawl's attention into stock models, through the interfaces that transformers offers.

A forward pass is given an `Attention` as a keyword, which the model passes to every layer.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, TypeVar

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

IMPLEMENTATION = "pawl"
Positions = TypeVar("Positions", np.ndarray, Tensor)


class UnshareableError(Exception):
    """The model needs an attention feature that Pawl lacks. The message is a clause that names the feature."""


@dataclass(frozen=True)
class LayerRule:
    """The settings with which one layer computes attention scores."""

    scale: float
    window: int | None
    softcap: float | None
    chunk: int | None = None  # A token sees only its own chunk of this many positions. This excludes a window.
    # One more logit in each head's softmax, which is not scaled and has no value. It is the layer's own weight.
    sinks: Tensor | None = field(default=None, compare=False)

    def earliest(self, positions: Positions) -> Positions:
        """Return the first position that a token at each of `positions` may see. It may be negative."""
        if self.chunk is not None:
            return positions - positions % self.chunk
        return positions * 0 if self.window is None else positions - (self.window - 1)

    def capped(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap


@dataclass(frozen=True)
class AttentionShape:
    """One kind of attention layer of a model. A kernel is checked on each kind before it is used."""

    heads: int
    key_heads: int
    key_width: int
    value_width: int
    rule: LayerRule  # Without its sinks.
    has_sinks: bool = False

    @classmethod
    def of(cls, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> "AttentionShape":
        return cls(
            len(query), len(key), key.shape[-1], value.shape[-1], replace(rule, sinks=None), rule.sinks is not None
        )


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, rule: LayerRule) -> Tensor:
        """Map [heads, tokens, dim] inputs to [tokens, heads, dim]. Key and value may have fewer heads than query."""


@dataclass(frozen=True)
class MaskStandIn:
    """What a mask would say. The model routes it to the layers of its kind, so Pawl need not parse the config."""

    window: int | None = None
    chunk: int | None = None
    attention: Attention | None = None  # Set for a layer that does not get the pass's keywords.

    def __getitem__(self, _: Any) -> Self:
        """Let a model select the rows of the queries that it computes, which without a cache are all of them."""
        return self


def _describe_mask(
    *, mask_function: Callable[..., Any], local_size: int | None = None, use_vmap: bool = False, **_: Any
) -> MaskStandIn:
    """Tell the kind of a mask from the functions that it is made of. A short probe could not tell long ones apart."""
    parts = set(_parts_of(mask_function))
    if use_vmap or "blockwise_overlay" in parts:
        raise UnshareableError("it has a custom attention mask")
    local = parts & {"sliding_window_overlay", "chunked_overlay"}
    if len(local) != (local_size is not None):
        raise UnshareableError("it has an unknown kind of local attention")
    return MaskStandIn(chunk=local_size) if "chunked_overlay" in local else MaskStandIn(window=local_size)


def _parts_of(function: Any) -> Iterator[str]:
    """Yield the name of the function that made `function`, and likewise for every function that it closes over."""
    yield getattr(function, "__qualname__", "").partition(".")[0]
    for held in (cell.cell_contents for cell in getattr(function, "__closure__", None) or ()):
        for part in filter(callable, held if isinstance(held, tuple) else [held]):
            yield from _parts_of(part)


@torch.compiler.disable  # Shapes and control flow differ for every row.
def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: MaskStandIn,
    *,
    pawl_attention: Attention | None = None,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    attention = pawl_attention or attention_mask.attention
    if attention is None:
        raise UnshareableError("its layers do not pass keywords on to their attention")
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    rule = LayerRule(scale, attention_mask.window, softcap, attention_mask.chunk, s_aux)
    return attention(query.squeeze(0), key.squeeze(0), value.squeeze(0), rule)[None], None


AttentionInterface.register(IMPLEMENTATION, _attend)
AttentionMaskInterface.register(IMPLEMENTATION, _describe_mask)
