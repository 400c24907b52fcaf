"""Every layout of the Megatron back end computes what the stock model does in one process."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.parity import SCENARIOS, Case, assert_same, saved_model, train

pytestmark = pytest.mark.megatron
_SP, _PP = "tensor_parallel=2 sequence_parallel=true", "pipeline_parallel=2"
_OVERLAP = "overlap=true bucket_size=2000"  # Several buckets, even for a tiny model.
_LORA, _RECOMPUTE = "model.lora.rank=3", "train.activation_checkpointing=true"
# With a vocabulary that no number of ranks here divides.
DENSE, SPARSE = {"family": "qwen2", "vocab_size": 45}, {"family": "qwen3_moe", "vocab_size": 45}
DEEP = DENSE | {"num_hidden_layers": 5}
LAYOUTS = [
    (DENSE, 2, ""),
    (DENSE, 2, _OVERLAP),
    (DENSE, 2, "tensor_parallel=2"),
    (DENSE, 2, _SP),
    (DENSE, 2, _PP),
    (DENSE, 2, "context_parallel=2"),
    (SPARSE, 2, "expert_parallel=2"),
    (SPARSE, 2, "expert_tensor_parallel=2"),
    (DENSE, 4, f"{_SP} context_parallel=2"),
    (DENSE, 4, f"{_PP} {_OVERLAP}"),
    (DEEP, 4, "pipeline_parallel=4 first_stage_layers=2"),
    (SPARSE, 4, f"{_SP} expert_parallel=2 expert_tensor_parallel=2"),
    (SPARSE, 4, f"{_SP} {_PP} expert_parallel=2"),
    (SPARSE, 4, f"context_parallel=2 expert_parallel=2 {_OVERLAP}"),
]
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
MODELS = {
    "llama3": {"family": "llama", "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}},
    "one key-value head": {"family": "llama", "num_key_value_heads": 1},
    "mistral": {"family": "mistral"},
    "qwen2, partly sliding": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 5,
        "max_window_layers": 1,
    },
    "qwen3 with yarn": {"family": "qwen3", "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **_YARN}},
    "qwen3_moe with a dense layer": {"family": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [0]},
    "mixtral": {"family": "mixtral"},
    "a padding token that is read": {"family": "llama", "pad_token_id": 7},
}
OPTIONS = [
    ("grpo", DENSE, 1, "", ()),
    ("grpo", DEEP, 2, f"{_PP} last_stage_layers=2", (_RECOMPUTE,)),
    ("sft", SPARSE, 2, f"{_SP} expert_parallel=2", (_RECOMPUTE, "train.max_grad_norm=null")),
    ("sft", SPARSE, 2, "", ("model.freeze_router=true",)),
    ("grpo", DENSE, 2, "tensor_parallel=2", (_LORA,)),
    ("critic", DENSE, 2, _SP, (_LORA, _RECOMPUTE)),
    ("dpo", DENSE, 2, _PP, (_LORA, "model.lora.target_modules=[v_proj,up_proj]", _RECOMPUTE)),
    ("sft", DENSE, 2, _PP, (_LORA, "model.lora.target_modules=[0.self_attn.q_proj]")),
    ("sft", DENSE, 4, f"{_PP} {_OVERLAP}", (_LORA, "model.lora.target_modules=[1.self_attn.q_proj]")),
    ("sft", SPARSE, 2, "", (_LORA, "model.lora.exclude_modules=[q_proj,k_proj,v_proj,o_proj,gate]")),
    ("grpo", SPARSE, 2, f"expert_parallel=2 {_OVERLAP}", (_LORA, "model.freeze_router=true")),
    ("value_head", SPARSE, 4, f"{_SP} expert_parallel=2 expert_tensor_parallel=2", (_LORA,)),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@cache
def alone(case):
    return train(case, (0, 1, 2))


@pytest.fixture
def compare(ranks, record_property):
    """Over three updates, as Megatron overlaps nothing in the first."""

    def compare(size, case):
        got = ranks(size).run(train, replace(case, layout=f"type=megatron {case.layout}"), (0, 1, 2))[0]
        record_property("difference", assert_same(got, alone(replace(case, layout=""))))

    return compare


def _named(value):
    return value["family"] if isinstance(value, dict) else None


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(("model", "size", "layout"), LAYOUTS, ids=_named)
def test_a_layout_matches_one_process(compare, models, model, size, layout, scenario, tied):
    compare(size, Case(scenario, saved_model(models, **model, tie_word_embeddings=tied), layout=layout))


@pytest.mark.parametrize("name", MODELS)
def test_a_family_matches_its_stock_model(compare, models, name):
    compare(2, Case("grpo", saved_model(models, **MODELS[name]), layout=_SP))


@pytest.mark.parametrize(("scenario", "model", "size", "layout", "overrides"), OPTIONS, ids=_named)
def test_an_option_does_what_it_does_in_one_process(compare, models, scenario, model, size, layout, overrides):
    compare(size, Case(scenario, saved_model(models, **model), overrides, layout))


@pytest.mark.parametrize(("model", "layout"), [(DENSE, _OVERLAP), (SPARSE, f"{_SP} expert_parallel=2")], ids=_named)
def test_bfloat16_is_near_float32_and_is_not_it(ranks, models, model, layout):
    case = Case("value_head", saved_model(models, **model))
    rounded = replace(case, overrides=("model.precision=bfloat16",), layout=f"type=megatron {layout}")
    got, expected = ranks(2).run(train, rounded, (0, 1, 2))[0], alone(case)
    np.testing.assert_allclose(got.norms, expected.norms, rtol=0.1)
    assert got.norms != pytest.approx(expected.norms, rel=1e-5)
    assert np.mean([np.abs(x - expected.weights[name]).mean() for name, x in got.weights.items()]) < 2e-3
