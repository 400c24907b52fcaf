"""Attention in which an image's tokens see each other both ways, which vLLM has only in its backends for GPUs.

As those backends do, the CPU's here keeps the images' places as `mm_prefix_range`, which a model clears for the layers
that stay causal.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackendImpl, CPUAttentionMetadataBuilder

_build, _forward = CPUAttentionMetadataBuilder.build, CPUAttentionBackendImpl.forward
_places: dict[int, list[tuple[int, int]]] = {}  # For the running layer: by request, each image's first and last token.


def in_one_image(request: int, queries: Tensor, keys: Tensor) -> Tensor:
    """Return [queries, keys]: whether both positions are in one image, if the running layer looks both ways in it."""
    together = torch.zeros(len(queries), len(keys), dtype=torch.bool)
    for first, last in _places.get(request, ()):
        together |= ((first <= queries) & (queries <= last))[:, None] & (first <= keys) & (keys <= last)
    return together


def build(self: Any, common_prefix_len: int, common_attn_metadata: Any, *rest: Any, **named: Any) -> Any:
    metadata = _build(self, common_prefix_len, common_attn_metadata, *rest, **named)
    metadata.mm_prefix_range = common_attn_metadata.mm_req_doc_ranges
    return metadata


def forward(self: Any, layer: Any, query: Any, key: Any, value: Any, cache: Any, metadata: Any, **named: Any) -> Any:
    _places.clear()
    _places.update(getattr(metadata, "mm_prefix_range", None) or {})
    return _forward(self, layer, query, key, value, cache, metadata, **named)


CPUAttentionMetadataBuilder.build, CPUAttentionBackendImpl.forward = build, forward
