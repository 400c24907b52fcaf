"""Each family trains on Megatron as it does in one process of plain torch, in every layout that divides it."""

from dataclasses import replace

import numpy as np
import pytest
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from pawl.components.trainers.megatron.support import require_support
from tests.megatron_families import MIXTURES, MODELS, RELEASES, saved_family, saved_quantised
from tests.parity import (
    BALANCING,
    BF16,
    BIAS,
    LORA,
    OVERLAP,
    PP,
    REPLAY,
    SP,
    Case,
    alone,
    assert_same,
    exported_weights,
    train,
)

_RECOMPUTE, _TP, _CP = "train.activation_checkpointing=true", "tensor_parallel=2", "context_parallel=2"
_EP, _ETP = "expert_parallel=2", "expert_tensor_parallel=2"
_STAGES = f"{PP} first_stage_layers=1"  # Any number of layers allows it.


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def compare(ranks, models, record_property):
    def compare(name, layout, *overrides, size=2, scenario="grpo", **changes):
        case = Case(scenario, saved_family(models, name, **changes), overrides)
        got = ranks(size).run(train, replace(case, layout=f"type=megatron {layout}"), (0, 1, 2))[0]
        record_property("difference", float(assert_same(got, alone(case))))

    return compare


def _layouts_of(name):
    return (f"{SP} {_EP}", f"{_CP} {_ETP}", _STAGES) if name in MIXTURES else (_TP, SP, _CP, _STAGES)


@pytest.mark.megatron
@pytest.mark.parametrize(("name", "layout"), [(name, layout) for name in MODELS for layout in _layouts_of(name)])
def test_a_family_matches_one_process(compare, name, layout):
    compare(name, layout)


@pytest.mark.families
@pytest.mark.parametrize("name", ["deepseek_v3", "gemma4-large", "gpt_oss", "nemotron_h", "qwen3_5_moe"])
def test_each_kind_of_layer_trains_with_replay_and_balancing(compare, name):
    compare(name, f"{SP} {_EP}", REPLAY, BALANCING)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("deepseek_v3", f"{SP} {_STAGES} {_EP}"),
        ("gpt_oss", f"{SP} {_EP} {_ETP} {OVERLAP}"),
        ("glm4_moe", f"{_CP} {_EP} {OVERLAP}"),
        *((name, f"{SP} {_CP} {_EP}") for name in ("qwen3_next", "nemotron_h")),
    ],
)
def test_kinds_of_parallelism_combine(compare, name, layout):
    compare(name, layout, _RECOMPUTE, size=4, scenario="sft")


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "layout", "changes"),
    [
        *((name, _TP, {"num_key_value_heads": 1}) for name in ("qwen3_5_text", "gemma3_text")),
        ("gpt_oss", SP, {"num_key_value_heads": 1}),
        ("gemma4_text", _TP, {"num_global_key_value_heads": 1}),
        ("deepseek_v3", _TP, {"first_k_dense_replace": 3, "rope_interleave": False}),
        ("nemotron_h", f"{SP} {_ETP}", {"moe_latent_size": 12, "mlp_bias": True, "use_bias": True}),
        ("qwen3_5_text", _CP, {"linear_num_key_heads": 1}),
        ("nemotron", SP, {"attention_bias": True, "mlp_bias": True}),
        ("glm4_moe", _EP, {"num_experts_per_tok": 1, "norm_topk_prob": False}),
    ],
    ids=str,
)
def test_a_variant_of_a_family_matches_one_process(compare, name, layout, changes):
    compare(name, layout, scenario="sft", **changes)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "scenario", "layout"), [("deepseek_v3", "critic", SP), ("gemma3_text", "value_head", _STAGES)]
)
def test_a_critic_matches_one_process(compare, name, scenario, layout):
    compare(name, layout, scenario=scenario)


@pytest.mark.megatron
def test_vectors_can_be_exempt_from_weight_decay(compare, models):
    exempt, folder = "train.optimizer.decay_vectors=false", saved_family(models, "gpt_oss")
    compare("gpt_oss", _EP, exempt)
    norms = [alone(Case("grpo", folder, x)).weights["model.norm.weight"] for x in ((), (exempt,))]
    assert (norms[1] - norms[0]).min() > 1e-3


@pytest.mark.megatron
@pytest.mark.parametrize("name", MODELS)
def test_adapters_match_one_process(compare, name):
    compare(name, f"{SP} {_ETP}" if name in MIXTURES else _TP, LORA)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "targets", "layout"), [("gpt_oss", "gate_up_proj", _ETP), ("nemotron_h", "experts.up_proj", _EP)]
)
def test_adapters_of_named_experts_match_one_process(compare, name, targets, layout):
    compare(name, layout, LORA, f"model.lora.target_modules=[{targets},experts.down_proj]", scenario="sft")


@pytest.mark.megatron
def test_a_stored_adapter_continues_as_in_one_process(compare, models, tmp_path):
    train(Case("sft", saved_family(models, "deepseek_v3"), (LORA,)), export=tmp_path / "model")
    compare("deepseek_v3", _EP, f"model.lora.adapter={tmp_path}/model-adapter", "model.freeze_router=true")


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "layout", "overrides"),
    [
        ("deepseek_v3", _STAGES, (REPLAY, BALANCING, BIAS, _RECOMPUTE)),
        ("deepseek_v3", f"{_CP} {_EP}", (REPLAY, BALANCING, BIAS, _RECOMPUTE)),
        ("glm4_moe", f"{_EP} {OVERLAP}", (BIAS, "model.freeze_router=true")),
        ("qwen3_next", _EP, (BALANCING, LORA)),
        ("nemotron_h", _STAGES, (REPLAY, BIAS)),
    ],
    ids=str,
)
def test_replay_and_balancing_mean_what_they_do_on_torch(compare, name, layout, overrides):
    compare(name, layout, *overrides)


@pytest.mark.megatron
@pytest.mark.parametrize("name", ["deepseek_v3", "glm4_moe", "gpt_oss", "nemotron_h", "qwen3_next", *RELEASES])
def test_checkpoints_move_both_ways_and_the_export_is_the_model(ranks, models, tmp_path, name):
    has_bias = name.startswith(("deepseek_v3", "glm4_moe", "nemotron_h"))
    case, (early, late) = Case("sft", saved_family(models, name), (BIAS,) * has_bias), (tmp_path / x for x in "ab")
    first, second = (f"{SP} {_EP}", _ETP) if name in MIXTURES else (SP, _STAGES)
    ranks(2).run(train, replace(case, layout=f"type=megatron {first}"), (0,), None, early)
    train(case, (1,), early, late)
    got = ranks(2).run(train, replace(case, layout=f"type=megatron {second}"), (2,), late, None, tmp_path / "model")[0]
    for key, values in alone(case).weights.items():
        np.testing.assert_allclose(got.weights[key], values, atol=1e-4, rtol=0, err_msg=key)
    kind = AutoModelForImageTextToText if name in RELEASES else AutoModelForCausalLM
    assert not kind.from_pretrained(tmp_path / "model", output_loading_info=True)[1]["missing_keys"]
    exported = exported_weights(case, tmp_path / "model")
    assert all(np.array_equal(values, got.weights[key]) for key, values in exported.items() if key in got.weights)
    again = ranks(2).run(train, Case("sft", tmp_path / "model", (), "type=megatron"), ())[0]
    np.testing.assert_equal(again.weights, got.weights)


@pytest.mark.megatron
@pytest.mark.parametrize(
    ("name", "layout", "changes"),
    [
        ("deepseek_v3", _ETP, {}),
        ("gpt_oss", _ETP, {"intermediate_size": 64}),
        *((name, _EP, {}) for name in ("qwen3_next", "nemotron_h")),
    ],
    ids=str,
)
def test_a_quantised_release_starts_from_the_weights_that_torch_reads(ranks, tmp_path, name, layout, changes):
    case = Case("sft", saved_quantised(tmp_path, name, **changes), layout=f"type=megatron {SP} {layout}")
    require_support(case.recipe(), case.recipe().train.backend, AutoConfig.from_pretrained(case.model))
    np.testing.assert_equal(ranks(2).run(train, case, ())[0].weights, train(replace(case, layout=""), ()).weights)


@pytest.mark.megatron
@pytest.mark.parametrize("name", MODELS)
def test_bfloat16_is_near_float32_and_is_not_it(ranks, models, name):
    case, layout = Case("grpo", saved_family(models, name)), f"type=megatron {_layouts_of(name)[0]}"
    got, expected = ranks(2).run(train, replace(case, overrides=(BF16,), layout=layout), (0,))[0], alone(case)
    assert got.norms[0] == pytest.approx(expected.norms[0], rel=0.25)  # Rounding changes some choices of experts.
    assert got.norms[0] != pytest.approx(expected.norms[0], rel=1e-6)
    errors = np.concatenate([x - expected.columns[key] for key, x in got.columns.items()])
    assert np.median(np.abs(errors[np.isfinite(errors) & (errors != 0)])) < 0.05
