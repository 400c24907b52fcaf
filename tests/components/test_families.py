"""A GRPO step of a tiny model of each family. The table in docs/models.md is what this finds."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pawl.components.recipe.load import load_recipe
from pawl.components.records import SAMPLER_LOGPROBS, Sampling
from pawl.components.trainers.megatron.support import FAMILIES as OF_MEGATRON
from tests.plain_loop import plain_steps
from tests.reference import plain_logprobs
from tests.tiny import VOCAB_SIZE, tiny_tokenizer

pytestmark = pytest.mark.families
# A family takes those of these that it has.
SIZES = {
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
_LATENT = {"num_key_value_heads": 4}
FAMILIES = {
    **{name: {} for name in ("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    **{name: {} for name in ("llama", "llama4_text", "gemma3_text", "gemma4_text", "glm4", "glm4_moe")},
    "glm4_moe_lite": _LATENT,
    "nemotron": {},
    "nemotron_h": {},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "smollm3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_samples_as_transformers_does_and_trains_and_the_docs_say_how(toy, tmp_path, family):
    usual = transformers.AutoConfig.for_model(family).to_dict()
    sizes = {name: value for name, value in SIZES.items() if name in usual}
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family])
    )
    module.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    stock = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")

    settings = f"model.name={tmp_path}", "train.steps=1", "rollout.max_new_tokens=8", "rollout.prompts_per_step=2"
    ((samples, loss, trainer),) = plain_steps(load_recipe(toy, [*settings, "algorithm.loss.entropy_coef=0.1"]))
    for x in samples[:4]:
        expected = plain_logprobs(stock, x.token_ids, x.loss_mask, Sampling()).detach().numpy()
        np.testing.assert_allclose(x.columns[SAMPLER_LOGPROBS][x.loss_mask], expected, atol=1e-4)
    trainer.export(tmp_path / "trained")
    before, after = (
        stock.state_dict(),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "trained").state_dict(),
    )
    assert np.isfinite(loss) and sum(not before[name].equal(after[name]) for name in before) > 0.8 * len(before)

    shares, megatron = "no" if trainer.slow_reason else "yes", "yes" if family in OF_MEGATRON else "no"
    assert f"| `{family}` | {shares} | {megatron} |" in (Path(__file__).parents[2] / "docs/models.md").read_text()
