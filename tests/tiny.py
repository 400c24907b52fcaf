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
NOT_SHARING = {
    "mamba": _SMALL | {"state_size": 4},
    "lfm2": _HEADS | {"layer_types": ["conv", "full_attention"], "block_multiple_of": 16},
    "bloom": _IDS | {"hidden_size": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.15},
}


def tiny_module(family="llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **(SHARING | NOT_SHARING)[family] | changes)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def tiny_tokenizer(chat_template=CHAT_TEMPLATE, wrapping="<s> $A"):
    """One token per character."""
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
    """A recipe, as a mapping, for a tiny model on a toy task: answer with the digit that the prompt ends on."""
    rows = [{"prompt": f"{letter} {digit}", "digit": digit} for letter in "abcdefghijklm" for digit in "17"]
    model = save_tiny_model(folder / "model", initializer_range=0.02, **model_changes)
    return digit_recipe(folder, model, rows, samples_per_prompt=8)


def digit_recipe(folder, model, rows, samples_per_prompt):
    """It rewards each row's `digit`, and holds out the last six rows."""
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
