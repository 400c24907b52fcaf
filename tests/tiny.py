"""Tiny random models and tokenizers, built offline."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SPECIAL = ["<pad>", "<s>", "</s>", "<|user|>", "<|assistant|>", "<|system|>"]
CHARACTERS = list("abcdefghijklmnopqrstuvwxyz0123456789 \n")
VOCAB_SIZE = len(SPECIAL) + len(CHARACTERS)
EOS = SPECIAL.index("</s>")
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% if enable_thinking is false %}now {% endif %}{% endif %}"
)
TOY_REWARD = "def score(prompt, completion, row):\n    return completion.count(row['digit']) / 3\n"

_IDS = {"vocab_size": VOCAB_SIZE, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": EOS}
_SMALL = _IDS | {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "initializer_range": 0.15}
_HEADS = _SMALL | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512}
_SLIDING = _HEADS | {"head_dim": 8, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SHARING = {
    "llama": _HEADS,
    "qwen2": _HEADS | {"tie_word_embeddings": True},
    "qwen3": _HEADS | {"head_dim": 16},
    "qwen3_moe": _HEADS | {"head_dim": 8, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mixtral": _HEADS | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma2": _SLIDING | {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0, "query_pre_attn_scalar": 8},
    "gemma3_text": _SLIDING,
    "mistral": _HEADS | {"sliding_window": 7},
    "phi3": _HEADS,
    "granite": _HEADS | {"logits_scaling": 2.0},
    "gpt2": _IDS | {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 512, "initializer_range": 0.15},
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_DELTA = _HEADS | {"head_dim": 8, "num_hidden_layers": 3, "linear_key_head_dim": 8, "linear_value_head_dim": 6}
_DELTA |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_SPARSE_DELTA = _DELTA | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 16}
_MAMBA = {name: value for name, value in _HEADS.items() if name != "num_hidden_layers"} | _EXPERTS
_MAMBA |= {"head_dim": 8, "mamba_num_heads": 4, "mamba_head_dim": 6, "ssm_state_size": 8, "n_groups": 2}
_MAMBA |= {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16, "chunk_size": 16}
_MAMBA |= {"layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"]}
HYBRIDS = {"qwen3_next": _SPARSE_DELTA, "qwen3_5_text": _DELTA, "qwen3_5_moe_text": _SPARSE_DELTA, "nemotron_h": _MAMBA}
_FOUR_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
# Chunks and the steps of the temperature are longer than the start-up probe, and shorter than the tests' sequences.
_LLAMA4 = {"attention_chunk_size": 11, "floor_scale": 13, "attn_scale": 0.5, "no_rope_layers": [1, 0]}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": _SLIDING["layer_types"] * 2, "num_kv_shared_layers": 2}
_GEMMA4 |= {"vocab_size_per_layer_input": VOCAB_SIZE, "hidden_size_per_layer_input": 8, "initializer_range": 0.05}
_GEMMA4 |= {"attention_k_eq_v": True, "global_head_dim": 16, "num_global_key_value_heads": 1}
# These share prefixes too, with the help of more than plain causal attention.
SPECIAL_LAYERS = HYBRIDS | {
    "gpt_oss": _SLIDING | _FOUR_EXPERTS,
    "llama4_text": _HEADS | _FOUR_EXPERTS | _LLAMA4 | {"head_dim": 8, "intermediate_size_mlp": 48},
    "nemotron": _HEADS,
    "gemma4_text": _SLIDING | _GEMMA4,
}
NOT_SHARING = {
    "mamba": _SMALL | {"state_size": 4},
    "lfm2": _HEADS | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "bloom": _IDS | {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15},
}
_SIZES = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCAB_SIZE),
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "max_position_embeddings": 128,
    "initializer_range": 0.1,
    "hidden_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "sliding_window": 5,
    **dict.fromkeys(("intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"), 16),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 16),
    **dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4),
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    **dict.fromkeys(("head_dim", "global_head_dim", "hidden_size_per_layer_input"), 8),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim", "ssm_state_size"), 8),
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "mamba_num_heads": 4,
    "n_groups": 1,
    "chunk_size": 8,
    **dict.fromkeys(("kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 8),
}


def shrunk_config(model_type, **changes):
    """Return a tiny configuration of any text model type, by shrinking each of the usual sizes that it has."""
    usual = transformers.AutoConfig.for_model(model_type).to_dict()
    sizes = {name: value for name, value in _SIZES.items() if name in usual}
    return transformers.AutoConfig.for_model(model_type, **sizes | changes)


def tiny_module(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **(SHARING | SPECIAL_LAYERS | NOT_SHARING)[family] | changes)
    module = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    for name, parameter in module.named_parameters():
        if family in HYBRIDS and name.endswith("A_log"):  # At the usual rates a state is forgotten within a few tokens.
            parameter.data = torch.linspace(-5, 0, len(parameter))
        elif family in HYBRIDS and name.endswith(("dt_bias", "conv1d.bias", "conv1d.weight", ".D")):
            parameter.data = 0.5 * torch.randn_like(parameter)
    return module


def tiny_tokenizer(chat_template=CHAT_TEMPLATE, wrapping="<s> $A"):
    """Return a tokenizer with one token per character."""
    core = Tokenizer(models.WordLevel({token: id for id, token in enumerate(SPECIAL + CHARACTERS)}, "<pad>"))
    core.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    core.decoder = decoders.Fuse()
    core.post_processor = processors.TemplateProcessing(single=wrapping, special_tokens=[("<s>", 1), ("</s>", EOS)])
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=chat_template
    )


def save_tiny_model(folder, family="llama", **changes):
    tiny_module(family, **changes).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def toy_recipe(folder, **model_changes):
    """Return a recipe mapping for a tiny model on a toy task: answer with the digit that the prompt ends on."""
    rows = [{"prompt": f"{letter} {digit}", "digit": digit} for letter in "abcdefghijklm" for digit in "17"]
    model = save_tiny_model(folder / "model", initializer_range=0.02, **model_changes)
    return digit_recipe(folder, model, rows, samples_per_prompt=8)


def digit_recipe(folder, model, rows, samples_per_prompt):
    """Return a recipe mapping that rewards each row's `digit`, and holds out the last six rows."""
    (folder / "reward.py").write_text(TOY_REWARD)
    return {
        "model": {"name": str(model), "precision": "float32"},
        "data": {
            "train": str(write_rows(folder / "train.jsonl", rows[:-6])),
            "validation": str(write_rows(folder / "validation.jsonl", rows[-6:])),
        },
        "environment": {"type": "python", "function": f"{folder / 'reward.py'}:score"},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": samples_per_prompt, "max_new_tokens": 3},
        "train": {"steps": 4, "optimizer": {"lr": 3e-3}},
        "resources": {"gpus_per_node": 0},
    }
