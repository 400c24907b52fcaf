"""Models with random weights and the shapes of real ones, for hosts that cannot download any."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_DIMENSIONS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
SHAPES = {
    "tiny": (64, 128, 2, 4, 2, 512),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1.5b": (1536, 8960, 28, 12, 2, 151936),
}
_BIAS = 32
_HYBRID_DIMENSIONS = (*_DIMENSIONS, "head_dim")
# Sizes as above, the recurrent layers' heads and the width of their keys, and the vocabulary. A quarter of Qwen3.5's
# layers have attention. The sizes named 135m have about 100 million parameters in both tables.
_QWEN3_5 = {
    "tiny": (64, 128, 4, 4, 2, 16, 4, 16, 512),
    "135m": (512, 1536, 16, 4, 1, 256, 8, 128, 49152),
    "1.5b": (2048, 6144, 24, 8, 2, 256, 16, 128, 151936),
}
# Nemotron-H has one attention layer for each six Mamba layers and six MLPs.
_NEMOTRON_H = {
    "tiny": (64, 128, 13, 4, 2, 16, 4, 16, 512),
    "135m": (512, 2560, 26, 4, 1, 128, 16, 128, 49152),
    "1.5b": (1536, 8192, 26, 12, 2, 128, 48, 128, 151936),
}
_NEMOTRON_H_LAYERS = "M-M-M-M*-M-M-"


def save_random_model(shape: str, folder: Path, device: torch.device) -> Path:
    """Save a bfloat16 Qwen2 whose biases, like the real ones, make attention scores reach some thousands."""
    *dimensions, vocab = SHAPES[shape]
    sizes = dict(zip(_DIMENSIONS, dimensions, strict=True))
    config = AutoConfig.for_model("qwen2", vocab_size=vocab, tie_word_embeddings=True, rope_theta=1e9, **sizes)
    torch.manual_seed(0)
    with device, torch.no_grad():
        module = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        half = config.hidden_size // config.num_attention_heads // 2
        for layer in module.model.layers:
            for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
                # In the pair of dimensions that the rotary embedding turns the least.
                projection.bias.view(-1, half)[:, -1] = _BIAS
                projection.weight.view(-1, half, config.hidden_size)[:, -1] = 0
    module.save_pretrained(folder)
    return folder


def _qwen3_5(shape: str) -> dict[str, Any]:
    *dimensions, heads, width, vocab = _QWEN3_5[shape]
    recurrent = {f"linear_num_{x}_heads": heads for x in ("key", "value")}
    recurrent |= {f"linear_{x}_head_dim": width for x in ("key", "value")}
    sizes = dict(zip(_HYBRID_DIMENSIONS, dimensions, strict=True))
    return sizes | recurrent | {"vocab_size": vocab, "tie_word_embeddings": True}


def _nemotron_h(shape: str) -> dict[str, Any]:
    *dimensions, heads, width, vocab = _NEMOTRON_H[shape]
    sizes = dict(zip(_HYBRID_DIMENSIONS, dimensions, strict=True))
    layers = _NEMOTRON_H_LAYERS * (sizes.pop("num_hidden_layers") // len(_NEMOTRON_H_LAYERS))
    recurrent = {"mamba_num_heads": heads, "mamba_head_dim": width // 2, "ssm_state_size": width, "n_groups": 1}
    return sizes | recurrent | {"vocab_size": vocab, "hybrid_override_pattern": layers}


HYBRIDS = {"qwen3_5_text": _qwen3_5, "nemotron_h": _nemotron_h}


def save_random_hybrid(model_type: str, shape: str, folder: Path, device: torch.device, **changes: Any) -> Path:
    """Save a bfloat16 model that has both attention and recurrent layers."""
    config = AutoConfig.for_model(model_type, **HYBRIDS[model_type](shape) | changes)
    torch.manual_seed(0)
    with device:
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder
