"""Tiny mixtures of experts, made-up routes for them, and plain transformers forced to follow such routes."""

import zlib
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
import transformers

from pawl.components.models.routers import find_routers
from pawl.components.records import NO_EXPERT
from tests.tiny import NOT_SHARING, SHARING, SPECIAL_LAYERS, shrunk_config, tiny_module

EXPERTS = 4  # Every tiny mixture has at least this many.
_SHALLOW = {"num_hidden_layers": 3}
_LATENT = _SHALLOW | {"num_key_value_heads": 4, "routed_scaling_factor": 1.5}
_GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 1}
_GEMMA = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
# The settings that set each family's releases apart, for the families that `tiny_module` lacks.
_RELEASE_SETTINGS = {
    "deepseek_v2": _LATENT | {"q_lora_rank": None},
    "deepseek_v3": _LATENT | _GROUPS,
    "glm4_moe_lite": _LATENT,
    "glm4_moe": _SHALLOW | {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5},
    "gemma4_moe": _GEMMA | {"enable_moe_block": True, "top_k_experts": 2, "attention_k_eq_v": True},
}
_MODEL_TYPES = {"gemma4_moe": "gemma4_text"}
MIXTURES = ("qwen3_moe", "mixtral", "qwen3_next", "qwen3_5_moe_text", "llama4_text", "nemotron_h", "gpt_oss")
MIXTURES += tuple(_RELEASE_SETTINGS)


def family_module(family, **changes):
    """Return a tiny model of any family. A router's bias is not 0, so that it changes the router's choices."""
    if family in SHARING | SPECIAL_LAYERS | NOT_SHARING:
        module = tiny_module(family, **changes)
    else:
        torch.manual_seed(0)
        config = shrunk_config(_MODEL_TYPES.get(family, family), **_RELEASE_SETTINGS.get(family, {}) | changes)
        module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in module.named_parameters() if family.startswith("gemma4") else ():
        if "norm" in name and ("q_norm" in name or "post_" in name):
            parameter.data *= 0.3  # At 1, the stock model's float32 gradients are off by 1e-4 from its float64 ones.
    for name, buffer in module.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0, 0.05)
    return module


@cache
def _route_shape(folder):
    with torch.device("meta"):
        module = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))
    routers = find_routers(module)
    return len(routers), routers[0].top_k


def with_made_up_routes(samples, folder):
    """Give each token random experts, which depend only on the tokens up to it."""
    routers, top_k = _route_shape(folder)

    def routes(token_ids):
        seeds = (zlib.crc32(token_ids[:end].tobytes()) for end in range(1, len(token_ids)))
        rows = [np.random.default_rng(seed).random((routers, EXPERTS)).argsort()[:, :top_k] for seed in seeds]
        return np.array([*rows, np.full((routers, top_k), NO_EXPERT)], dtype=np.int16)

    return [replace(x, routes=np.concatenate([routes(c.token_ids) for c in x.contexts()])) for x in samples]


@contextmanager
def plain_routing(routes=None):
    """Watch the last `torch.topk` of each stock router, or make it pick `routes` [tokens, routers, top_k].

    Yield a list that gets the router's own choice and the choice that was used, for each router.
    """
    topk, seen = torch.topk, []

    def pick(scores, k, dim=-1, **options):
        if scores.shape[-1] < EXPERTS:  # It chooses among groups.
            return topk(scores, k, dim, **options)
        own = topk(scores, k, dim, **options).indices
        used = own if routes is None else torch.as_tensor(routes[: len(own), len(seen)]).long()
        seen.append((own, used))
        return scores.gather(dim, used), used

    with patch("torch.topk", pick):
        yield seen
