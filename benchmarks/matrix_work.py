"""Counts the matrix products that a GRPO step needs, and measures this machine's rate for such products."""

import statistics
import time
from collections.abc import Callable, Sequence

import numpy as np
import torch
from transformers import AutoConfig

from pawl.components.packing.tree import build_tree

_PASSES = 5  # Sampling, the reference, the policy, and a backward pass that counts twice.
_SIDE = 2048


def step_flops(model: str, samples: Sequence[tuple[list[int], int]]) -> float:
    """Count the FLOPs of a dense Llama, with each shared token once. A sample is its ids and its prompt's length."""
    config = AutoConfig.from_pretrained(model)
    tree = build_tree([np.array(ids[:-1]) for ids, _ in samples])
    predicting = {node for path, (_, prompt) in zip(tree.paths, samples, strict=True) for node in path[prompt - 1 :]}
    queries, keys = (config.head_dim * heads for heads in (config.num_attention_heads, config.num_key_value_heads))
    layer = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size) * len(tree.token_ids)
    attention = 2 * queries * int((tree.positions + 1).sum())
    head = config.hidden_size * config.vocab_size * len(predicting)
    return 2.0 * _PASSES * (config.num_hidden_layers * (layer + attention) + head)


def matrix_rate(dtype: torch.dtype, seconds: float = 5) -> float:
    """Measure FLOPs a second on large square matrices, by the faster of torch's two libraries for the CPU."""
    matrix = torch.randn(_SIDE, _SIDE, dtype=dtype)
    products: list[Callable[[], object]] = [lambda: matrix @ matrix]
    if torch.backends.mkldnn.is_available() and dtype == torch.float32:  # bfloat16 goes to oneDNN anyway.
        products.append(lambda: torch.ops.mkldnn._linear_pointwise(matrix, matrix, None, "none", [], ""))
    times, end = [list[float]() for _ in products], time.perf_counter() + seconds
    while time.perf_counter() < end:
        for product, own in zip(products, times, strict=True):
            began = time.perf_counter()
            product()
            own.append(time.perf_counter() - began)
    return 2 * _SIDE**3 / min(map(statistics.median, times))
