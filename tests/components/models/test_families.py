"""A GRPO step of a tiny model of each family. The table in docs/models.md is what this finds."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from pawl.components.models.families import family_of
from pawl.components.models.fast_path_forecast import forecast_slow_reason
from pawl.components.models.language_model import LanguageModel
from pawl.components.recipe.load import load_recipe
from pawl.components.records import SAMPLER_LOGPROBS, Sampling
from tests.plain_loop import plain_steps
from tests.reference import plain_logprobs
from tests.tiny import NOT_SHARING, SPECIAL_LAYERS, shrunk_config, tiny_module, tiny_tokenizer

pytestmark = pytest.mark.families
_LATENT = {"num_key_value_heads": 4}
FAMILIES = {
    **{name: {} for name in ("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")},
    **{name: {} for name in ("llama", "llama4_text", "gemma3_text", "gemma4_text", "glm4", "glm4_moe")},
    "glm4_moe_lite": _LATENT,
    "nemotron": {},
    "nemotron_h": {},
    "deepseek_v2": _LATENT,
    "deepseek_v3": _LATENT,
    "gpt_oss": {},
    "smollm3": {},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_it_samples_as_transformers_does_and_trains_and_the_docs_say_how(toy, tmp_path, family):
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_config(shrunk_config(family, **FAMILIES[family]))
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

    assert trainer.slow_reason is None
    megatron = "yes" if family_of(family).megatron else "no"
    assert f"| `{family}` | yes | {megatron} |" in (Path(__file__).parents[3] / "docs/models.md").read_text()


@pytest.mark.parametrize("family", [*SPECIAL_LAYERS, *NOT_SHARING])
def test_the_forecast_for_a_model_too_large_to_probe_is_what_the_probe_finds(tmp_path, family):
    module = tiny_module(family)
    module.config.save_pretrained(tmp_path)  # Without its weights, a model is judged as a large one is.
    assert forecast_slow_reason(LanguageModel, tmp_path, torch.float32, False) == LanguageModel(module).slow_reason
