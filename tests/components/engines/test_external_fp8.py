"""FP8 weights and an FP8 cache on the real vLLM and SGLang, on a CPU."""

import copy

import pytest
import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask
from transformers.models.llama.modeling_llama import eager_attention_forward

from pawl.components.engines.base import Request
from tests.engine_contract import PROMPTS, assert_exact, install, requests
from tests.engine_families import moved, save_family, send
from tests.external_engines import started
from tests.tiny import save_tiny_model, tiny_module


def in_fp8(tensor, scale):
    return (tensor / scale).to(torch.float8_e4m3fn).float() * scale


def rounded(module, is_quantised, scaling="block"):
    """With FP8's rounding of the chosen weights, written out block by block."""
    other = copy.deepcopy(module)
    for name, parameter in other.named_parameters():
        for matrix in parameter.data.view(-1, *parameter.shape[-2:]) if is_quantised(name) else ():
            if scaling == "mx":
                for block in matrix.split(32, 1):
                    block.copy_(in_fp8(block, 2 ** (block.abs().amax(1, keepdim=True) / 448).log2().ceil()))
            else:
                for block in (block for rows in matrix.split(128) for block in rows.split(128, 1)):
                    block.copy_(in_fp8(block, block.abs().max() / 448))
    return other


@pytest.mark.parametrize(
    ("engine_name", "family", "scaling", "changes"),
    [
        pytest.param("vllm", "qwen3_moe", "block", {"mlp_only_layers": [1]}, marks=pytest.mark.vllm),
        pytest.param("vllm", "qwen3_moe", "mx", {"mlp_only_layers": [1]}, marks=pytest.mark.vllm),
        pytest.param("vllm", "qwen3", "mx", {"tie_word_embeddings": True}, marks=pytest.mark.vllm),
        pytest.param("sglang", "qwen3_moe", "block", {}, marks=pytest.mark.sglang),
        pytest.param("sglang", "llama", "block", {}, marks=pytest.mark.sglang),
    ],
)
def test_fp8_weights_arrive_in_the_layout_that_the_engine_computes_with(
    tmp_path, engine_name, family, scaling, changes
):
    sizes = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "moe_intermediate_size": 128}
    sizes |= {"num_hidden_layers": 4, "initializer_range": 0.05, **changes}
    save_tiny_model(tmp_path, family, **sizes)
    fp8 = {"first_layers": 1, "exclude_modules": ["o_proj", "3.self_attn"], "scaling": scaling}

    def is_quantised(name):
        return "_proj" in name and not any(part in name for part in (".0.", "o_proj", "3.self_attn"))

    with started(tmp_path, engine_name, fp8=fp8, weight_bucket_mb=1) as engine:
        for seed in (1, 2):
            module = tiny_module(family, seed, **sizes)
            for name, parameter in module.named_parameters():  # So that a scale in the wrong place shows.
                if "_proj" in name:
                    parameter.data[..., :128, :128] *= 3
            install(engine, module)
            completions = engine.generate(asked := requests(samples=1)[:3])
            assert_exact(rounded(module, is_quantised, scaling), asked, completions, 5e-4)
            with pytest.raises(AssertionError):
                assert_exact(module, asked, completions, 1e-2)


@pytest.mark.parametrize("family", ["qwen3_5_moe_release", "glm4_moe_lite", "nemotron_h"])
@pytest.mark.parametrize("engine_name", [pytest.param(x, marks=getattr(pytest.mark, x)) for x in ("vllm", "sglang")])
def test_fp8_leaves_recurrent_and_latent_projections_alone(tmp_path, engine_name, family):
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")
    sizes = dict.fromkeys((*widths, "moe_shared_expert_intermediate_size"), 128)
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    if (engine_name, family) == ("vllm", "nemotron_h"):  # On a CPU, vLLM has no FP8 experts without gates.
        sizes["hybrid_override_pattern"] = "M-*-"
    module = moved(save_family(tmp_path, family, **sizes), 1)
    kinds = tuple(f".{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down", "gate_up"))
    with started(tmp_path, engine_name, fp8={}) as engine:
        send(engine, tmp_path, module, 1)
        completions = engine.generate(asked := [Request(PROMPTS[0], 0, 3)])
    assert_exact(rounded(module, lambda name: name.removesuffix(".weight").endswith(kinds)), asked, completions, 2e-3)


def attend_over_fp8(module, query, key, value, *rest, **named):
    key, value = (in_fp8(x, x.abs().amax(-1, keepdim=True) / 448) for x in (key, value))
    return eager_attention_forward(module, query, key, value, *rest, **named)


@pytest.mark.vllm
def test_an_fp8_cache_follows_the_size_of_each_versions_keys_and_values(tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 32, "num_hidden_layers": 1}
    AttentionInterface.register("fp8_cache", attend_over_fp8)
    AttentionMaskInterface.register("fp8_cache", eager_mask)
    asked = [Request(PROMPTS[0], 0, 3)]
    with started(save_tiny_model(tmp_path, **sizes), "vllm", fp8={"scaling": "mx", "kv_cache": True}) as engine:
        for growth in (1, 1024):  # Under a scale that was kept from before, the second version's values would clip.
            module = tiny_module(**sizes)
            module.model.layers[0].self_attn.v_proj.weight.data *= growth
            module.model.layers[0].self_attn.o_proj.weight.data /= growth
            install(engine, module)
            completions, plain = engine.generate(asked), rounded(module, lambda name: "_proj" in name, "mx")
            with pytest.raises(AssertionError):
                assert_exact(plain, asked, completions, 1e-3)
            plain.set_attn_implementation("fp8_cache")
            assert_exact(plain, asked, completions, 1e-3)
