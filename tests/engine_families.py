"""Tiny models with the architecture and the files of each family's releases, in sizes that vLLM and SGLang take."""

import copy

import torch
import transformers

from pawl.components.models.language_model import LanguageModel
from tests.tiny import EOS, VOCAB_SIZE, tiny_tokenizer

_BASE = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
_BASE |= {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "initializer_range": 0.1}
_BASE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_HEADS = _BASE | {"head_dim": 32}
_DELTA = _HEADS | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
_DELTA |= {"linear_value_head_dim": 16, "full_attention_interval": 2}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_QWEN3_5 = _DELTA | {"rope_parameters": _AXES | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_QWEN_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS |= {"shared_expert_intermediate_size": 32}
_GROUPED = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "routed_scaling_factor": 2.5}
_LATENT = (
    _BASE | _GROUPED | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 32, "first_k_dense_replace": 1}
)
_LATENT |= {"qk_nope_head_dim": 16, "qk_rope_head_dim": 16, "v_head_dim": 32, "topk_method": "noaux_tc"}
_MAMBA = {"mamba_num_heads": 8, "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16}
_NEMOTRON = _HEADS | _GROUPED | _MAMBA | {"num_hidden_layers": 4, "moe_shared_expert_intermediate_size": 32}
_NEMOTRON |= {"hybrid_override_pattern": "ME*-"}
_GEMMA = _HEADS | {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA |= {"sliding_window": 8, "global_head_dim": 64, "vocab_size_per_layer_input": VOCAB_SIZE}
_GEMMA |= {"final_logit_softcapping": 30.0}
_GEMMA_EDGE = _GEMMA | {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 2, "use_double_wide_mlp": True}
_GEMMA_EXPERTS = _GEMMA | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
_GEMMA_EXPERTS |= {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32}
_LLAMA4 = _HEADS | {"num_hidden_layers": 4, "num_local_experts": 4, "intermediate_size_mlp": 96}
_LLAMA4 |= {"interleave_moe_layer_step": 2, "attention_chunk_size": 128, "floor_scale": 4}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 128}
_YARN |= {"beta_fast": 32.0, "beta_slow": 1.0}
_TOWER = {"hidden_size": 32, "intermediate_size": 32}
_QWEN_TOWER = _TOWER | {"depth": 1, "num_heads": 2, "out_hidden_size": 64, "num_position_embeddings": 16}
_GEMMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
_LLAMA_TOWER = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28, "vision_output_dim": 32}
_LLAMA_TOWER |= {"projector_input_dim": 32, "projector_output_dim": 32}

FAMILIES = {  # By name, the model type and its configuration. A release has towers beside its language model.
    "qwen3_5_text": ("qwen3_5_text", _QWEN3_5),
    "qwen3_5_moe_text": ("qwen3_5_moe_text", _QWEN3_5 | _QWEN_EXPERTS),
    "qwen3_5_release": (
        "qwen3_5",
        {
            "text_config": _QWEN3_5 | {"tie_word_embeddings": True},
            "vision_config": _QWEN_TOWER,
            "tie_word_embeddings": True,
        },
    ),
    "qwen3_5_moe_release": ("qwen3_5_moe", {"text_config": _QWEN3_5 | _QWEN_EXPERTS, "vision_config": _QWEN_TOWER}),
    "qwen3_next": ("qwen3_next", _DELTA | _QWEN_EXPERTS),
    "nemotron_h": ("nemotron_h", _NEMOTRON),
    "nemotron_h_latent": ("nemotron_h", _NEMOTRON | {"moe_latent_size": 32}),
    "gemma4_text": ("gemma4_text", _GEMMA_EXPERTS),
    "gemma4_edge_release": ("gemma4", {"text_config": _GEMMA_EDGE, "vision_config": _GEMMA_TOWER}),
    "gemma4_moe_release": ("gemma4", {"text_config": _GEMMA_EXPERTS, "vision_config": _GEMMA_TOWER}),
    "glm4_moe": ("glm4_moe", _HEADS | _GROUPED | {"use_qk_norm": True, "attention_bias": True}),
    "glm4_moe_lite": ("glm4_moe_lite", _LATENT),
    "deepseek_v3": (
        "deepseek_v3",
        _LATENT
        | {"n_group": 2, "topk_group": 1, "scoring_func": "sigmoid", "moe_layer_freq": 1}
        | {"rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "gpt_oss": (
        "gpt_oss",
        _HEADS
        | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8}
        | {"rope_parameters": _YARN | {"truncate": False}},
    ),
    "llama4_text": ("llama4_text", _LLAMA4),
    "llama4_release": ("llama4", {"text_config": _LLAMA4, "vision_config": _LLAMA_TOWER}),
}


def save_family(folder, name, **changes):
    """Save a random model of a family, and return what plain transformers loads from it as a causal model."""
    model_type, settings = FAMILIES[name]
    torch.manual_seed(0)
    if "text_config" in settings:
        settings = settings | {"text_config": settings["text_config"] | changes}
        builder = transformers.AutoModelForImageTextToText
    else:
        settings, builder = settings | changes, transformers.AutoModelForCausalLM
    builder.from_config(transformers.AutoConfig.for_model(model_type, **copy.deepcopy(settings))).save_pretrained(
        folder
    )
    tiny_tokenizer().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def moved(module, seed):
    """Return a copy in which all that a checkpoint holds is different, such as a router's bias, which is a buffer."""
    other, random = copy.deepcopy(module), torch.Generator().manual_seed(seed)
    for tensor in other.state_dict().values():
        tensor += 0.1 * torch.randn(tensor.shape, generator=random).to(tensor)
    return other


def send(engine, folder, module, version):
    """Send what a trainer would, one tensor at a time, which parts every pair that an engine joins."""
    tensors = module.state_dict()
    for name in LanguageModel.blank(folder).weights():
        engine.load_weights({name: tensors[name]})
    engine.commit_weights(version)
