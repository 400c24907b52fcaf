"""The checks of whether a model can take the fast path, on which sequences share one row and their prefixes."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor

from pawl.components.models.stock_layers import recurrent_shapes_of, sets_temperature_by_position

_IDS = ([5, 9, 2, 7, 3, 8], [5, 9, 2, 4, 6, 1], [8, 3, 6], [8, 3, 1, 4, 7], [9, 2, 6, 5])
_TEXTS = (
    "The train left the station at noon.",
    "The train left two hours late today.",
    "She bought three apples and a pear.",
    "She bought a ticket to the city.",
    "Water boils when it is heated.",
)
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
_HYBRID_LAYERS = {"linear_attention", "mlp", "moe"}
_FLOAT32_LIMIT, _BFLOAT16_LIMIT = 1e-4, 0.1
_BFLOAT16_QUANTILE = 0.75


def known_obstacle(module: Any, config: Any) -> str | None:
    """Return why the architecture rules out the fast path, or None. Some reasons would not show in a short probe."""
    layer_types, recurrent = list(getattr(config, "layer_types", None) or ()), len(recurrent_shapes_of(module))
    is_known_hybrid = 0 < recurrent == layer_types.count("linear_attention")
    if other_layers := set(layer_types) - _ATTENTION_LAYERS - (_HYBRID_LAYERS if is_known_hybrid else set()):
        return f"it has {', '.join(sorted(other_layers))} layers"
    if is_known_hybrid and "full_attention" not in layer_types:
        return "it has no attention layers"
    if not is_known_hybrid and getattr(module, "_is_stateful", False):
        return "it has recurrent layers"
    if not is_known_hybrid and not module.is_backend_compatible():  # The hybrids omit this flag.
        return "its attention cannot be replaced"
    if getattr(config, "attn_temperature_tuning", False) and not sets_temperature_by_position(module):
        return "its attention's temperature depends on a token's place in the row"
    if follows_longest_row(config):
        return "its position encoding depends on the longest sequence in the row"
    return None


def follows_longest_row(config: Any) -> bool:
    return (getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope"


def probe_sequences(folder: str, vocab_size: int, dtype: torch.dtype) -> list[np.ndarray]:
    """Return sequences that form a small tree. bfloat16 gets real text: arbitrary ids magnify its rounding tenfold."""
    path = Path(folder, "tokenizer.json")
    texts = _encoded_texts(path) if folder and dtype != torch.float32 and path.exists() else ()
    return [np.array(ids) % vocab_size for ids in (texts if texts and all(texts) else _IDS)]


@lru_cache(maxsize=1)
def _encoded_texts(path: Path) -> tuple[list[int], ...]:
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer.no_padding()
    return tuple(tokenizer.encode(text).ids for text in _TEXTS)


def stock_attentions(module: Any, dtype: torch.dtype) -> list[str]:
    """Return the implementations to compare with. In bfloat16 `eager` rounds scores, and `sdpa` ignores a soft cap."""
    return ["sdpa", "eager"] if dtype != torch.float32 and module._supports_sdpa else ["eager"]


def excess_error(shared: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the relative error of [tokens, width] outputs as a multiple of its limit.

    In bfloat16 the worst quarter of the tokens is left out, because rounding may send a token to another expert.
    """
    errors = ((shared - expected).norm(dim=-1) / expected.norm(dim=-1).mean()).nan_to_num(torch.inf)
    if dtype == torch.float32:
        return errors.square().mean().sqrt() / _FLOAT32_LIMIT
    return errors.quantile(_BFLOAT16_QUANTILE, interpolation="lower") / _BFLOAT16_LIMIT


@contextmanager
def without_tf32() -> Iterator[None]:
    """Switch off TF32, whose ten bits are too few for the probe's limit. Some container images switch it on."""
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        yield
    finally:
        matmul.fp32_precision = before


@contextmanager
def without_kernel_advice() -> Iterator[None]:
    """Keep transformers from warning that its recurrent layers are slow, since only the probe runs them."""
    logger = logging.getLogger("transformers.integrations.hub_kernels")
    before, logger.disabled = logger.disabled, True
    try:
        yield
    finally:
        logger.disabled = before
