"""Tiny models of the families that Megatron trains, each with the features that set its releases apart."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

from tests.mixtures import family_module
from tests.tiny_releases import save_release

_YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
_GEMMA4 = {"hidden_size_per_layer_input": 0, "num_kv_shared_layers": 0, "final_logit_softcapping": 3.0}
_GEMMA4 |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 16}
_GEMMA4 |= {"attention_k_eq_v": True, "num_global_key_value_heads": 2}
_GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_SHALLOW = {"num_hidden_layers": 2}
# A random delta-net head can give almost 0, which its norm would scale up a thousandfold, and the rounding with it.
_DELTA = {"rms_norm_eps": 1e-3}
# By name, the model type and its changes to what `family_module` builds.
MODELS = {
    "deepseek_v2": ("deepseek_v2", {}),
    "deepseek_v3": ("deepseek_v3", {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
    "glm4": ("glm4", _SHALLOW),
    "glm4_moe": ("glm4_moe", {"rope_parameters": _YARN | {"partial_rotary_factor": 0.5}}),
    "glm4_moe_lite": ("glm4_moe_lite", {"v_head_dim": 12}),
    "gemma3_text": ("gemma3_text", {"query_pre_attn_scalar": 5}),
    "gemma4_text": ("gemma4_text", _GEMMA4),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS),
    "gpt_oss": ("gpt_oss", {"swiglu_limit": 1.0}),
    "nemotron": ("nemotron", {}),
    "nemotron_h": ("nemotron_h", {"routed_scaling_factor": 2.5, "time_step_limit": (0.1, 1.0)}),
    "qwen3_next": ("qwen3_next", _DELTA | {"mlp_only_layers": [1]}),
    "qwen3_5_text": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _DELTA),
    "smollm3": ("smollm3", _SHALLOW | {"no_rope_layers": [1, 0]}),
}
RELEASES = ("qwen3_5", "qwen3_5_moe", "gemma3", "gemma4-large", "gemma4_unified")  # Multimodal, trained on text.
MIXTURES = ("deepseek_v2", "deepseek_v3", "glm4_moe", "glm4_moe_lite", "gemma4_moe", "gpt_oss", "nemotron_h")
MIXTURES += ("qwen3_next", "qwen3_5_moe_text", "qwen3_5_moe", "gemma4-large")


def family_config(name, **changes):
    return _module(name, **changes).config


def saved_family(folder, name, **changes):
    """Save a model with no weight at its initial constant, so that a mishandled norm, bias or scale shows."""
    path = folder / "-".join([name, *(f"{key}={value}" for key, value in changes.items())])
    if name in RELEASES and not path.exists():
        save_release(path, name)
        if name.startswith("gemma4"):  # It does not scale its scores, so random queries would magnify any rounding.
            tensors = load_file(path / "model.safetensors")
            softened = {key: x * 0.3 if key.endswith("q_norm.weight") else x for key, x in tensors.items()}
            save_file(softened, path / "model.safetensors", {"format": "pt"})
    elif not path.exists():
        module = _module(name, **changes)
        for key, tensor in module.state_dict().items():
            if (tensor.ndim == 1 or key.endswith("_bias")) and "correction" not in key:
                tensor += 0.1 * torch.randn_like(tensor)
        module.save_pretrained(path)
    return path


def saved_quantised(folder, name, **changes):
    """Save a model as large ones are released: quantised, and with a further layer that predicts more tokens."""
    path = saved_family(folder, name, **changes)
    tensors = {key: x.clone() for key, x in load_file(path / "model.safetensors").items()}
    for key, x in list(tensors.items()):
        if x.ndim == 2 and re.search(r"_proj\w*\.weight$", key):
            scales = x.abs().amax(1, keepdim=True) / 400
            tensors |= {key: (x / scales).to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
        elif x.ndim == 3 and ".experts." in key:
            experts, inputs, outputs = tensors.pop(key).shape
            tensors[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            tensors[f"{key}_scales"] = torch.full((experts, outputs, inputs // 32), 122, dtype=torch.uint8)
    last = max(int(found[1]) for key in tensors if (found := re.search(r"\.layers\.(\d+)\.", key)))
    for key in [key for key in tensors if f".layers.{last}." in key]:
        rest = key.partition(f".layers.{last}.")[2]
        for start in (f"model.layers.{last + 1}", "mtp.layers.0"):
            tensors[f"{start}.{rest}"] = torch.zeros_like(tensors[key])
    save_file(tensors, path / "model.safetensors", {"format": "pt"})
    config = json.loads((path / "config.json").read_text()) | {"quantization_config": {"quant_method": "fp8"}}
    (path / "config.json").write_text(json.dumps(config))
    return path


def _module(name, **changes):
    model_type, usual = MODELS[name]
    return family_module(model_type, **usual | changes)
