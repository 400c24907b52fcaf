"""Every layout of either back end computes what the stock model does in one process."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.distributed as dist

from pawl.components.kernels import distribution
from pawl.components.records import Sampling
from tests.parity import BF16, LORA, OVERLAP, PP, SCENARIOS, SP, Case, alone, assert_same, on, saved_model, train
from tests.reference import plain_distribution

_RECOMPUTE, _CP, _EP = "train.activation_checkpointing=true", "context_parallel=2", "expert_parallel=2"
DENSE, SPARSE = {"family": "qwen2"}, {"family": "qwen3_moe"}
ODD, ODD_SPARSE = (model | {"vocab_size": 45} for model in (DENSE, SPARSE))  # No number of ranks here divides it.
DEEP = ODD | {"num_hidden_layers": 5}
LAYOUTS = [
    *on("torch", *((DENSE, 2, x) for x in ("", "replicas=2", "cpu_offload=true", "tensor_parallel=2", SP, _CP))),
    *on("torch", *((SPARSE, 2, x) for x in ("", _EP, "tensor_parallel=2", f"{SP} {_EP}"))),
    *on(
        "torch",
        (DENSE, 4, "replicas=2"),
        (DENSE, 4, "tensor_parallel=2"),
        (DENSE, 4, f"{SP} {_CP}"),
        (DENSE, 4, f"{_CP} cpu_offload=true"),
        (DENSE, 4, f"{SP} replicas=2"),
        (SPARSE, 4, _EP),
        (SPARSE, 4, "expert_parallel=4 tensor_parallel=2"),
        (SPARSE, 4, f"{SP} {_EP} {_CP}"),
        (SPARSE, 4, f"{_EP} replicas=2"),
    ),
    *on("megatron", *((ODD, 2, x) for x in ("", OVERLAP, "tensor_parallel=2", SP, PP, _CP))),
    *on(
        "megatron",
        (ODD_SPARSE, 2, _EP),
        (ODD_SPARSE, 2, "expert_tensor_parallel=2"),
        (ODD, 4, f"{SP} {_CP}"),
        (ODD, 4, f"{PP} {OVERLAP}"),
        (DEEP, 4, "pipeline_parallel=4 first_stage_layers=2"),
        (ODD_SPARSE, 4, f"{SP} {_EP} expert_tensor_parallel=2"),
        (ODD_SPARSE, 4, f"{SP} {PP} {_EP}"),
        (ODD_SPARSE, 4, f"{_CP} {_EP} {OVERLAP}"),
    ),
]
_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
_YARN = {"factor": 4.0, "original_max_position_embeddings": 128}
_SLIDING = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
_OF_BOTH = [
    {"family": "llama", "rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **_LLAMA3}},
    {"family": "llama", "pad_token_id": 7},  # A padding token that is read.
    {"family": "mistral"},
    {"family": "qwen2", **_SLIDING},
    {"family": "qwen3", "rope_parameters": {"rope_type": "yarn", "rope_theta": 500.0, **_YARN}},
    {"family": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": [0]},
    {"family": "mixtral"},
]
FAMILIES = [
    *on("megatron", *((model, SP) for model in _OF_BOTH), ({"family": "llama", "num_key_value_heads": 1}, SP)),
    *on("torch", *((model, SP) for model in _OF_BOTH), (ODD, SP), ({"family": "phi3"}, "tensor_parallel=2")),
    *on("torch", *(({"family": name}, x) for name in ("gemma2", "gemma3_text", "granite") for x in (SP, _CP))),
    *on("torch", *(({"family": name}, "") for name in ("gpt2", "lfm2", "mamba", "bloom"))),
]
_MLP_PLAN = "plan.colwise=[mlp.gate_proj,mlp.up_proj] plan.rowwise=[mlp.down_proj]"
_ATTENTION = "[q_proj,k_proj,v_proj,o_proj]"
_IN_BOTH = [
    ("grpo", DENSE, (), 1, ""),
    ("sft", SPARSE, (_RECOMPUTE, "train.max_grad_norm=null"), 2, f"{SP} {_EP}"),
    ("dpo", DENSE, (_RECOMPUTE,), 2, _CP),
    ("sft", SPARSE, ("model.freeze_router=true",), 2, ""),
    ("grpo", DENSE, (LORA,), 2, "tensor_parallel=2"),
    ("critic", DENSE, (LORA, _RECOMPUTE), 2, SP),
    ("sft", SPARSE, (LORA, "model.lora.exclude_modules=[q_proj,k_proj,v_proj,o_proj,gate]"), 2, ""),
]
OPTIONS = [
    *on(
        "megatron",
        *_IN_BOTH,
        ("grpo", DEEP, (_RECOMPUTE,), 2, f"{PP} last_stage_layers=2"),
        ("dpo", ODD, (LORA, "model.lora.target_modules=[v_proj,up_proj]", _RECOMPUTE), 2, PP),
        ("sft", ODD, (LORA, "model.lora.target_modules=[0.self_attn.q_proj]"), 2, PP),
        ("sft", ODD, (LORA, "model.lora.target_modules=[1.self_attn.q_proj]"), 4, f"{PP} {OVERLAP}"),
        ("grpo", SPARSE, (LORA, "model.freeze_router=true"), 2, f"{_EP} {OVERLAP}"),
        ("value_head", SPARSE, (LORA,), 4, f"{SP} {_EP} expert_tensor_parallel=2"),
    ),
    *on(
        "torch",
        *_IN_BOTH,
        ("value_head", DENSE, (LORA,), 4, SP),
        ("grpo", SPARSE, (LORA,), 2, "tensor_parallel=2"),
        ("grpo", SPARSE, (LORA,), 2, SP),
        ("grpo", SPARSE, (LORA, f"model.lora.target_modules={_ATTENTION}"), 2, _EP),
        ("grpo", {"family": "llama", "num_key_value_heads": 1}, (), 2, f"tensor_parallel=2 {_MLP_PLAN}"),
        ("sft", DENSE, ("train.optimizer={name: torch.optim.SGD, options: {momentum: 0.9}}",), 4, SP),
        ("sft", DENSE, (_RECOMPUTE,), 2, "compile=true"),
        *(("sft", SPARSE | {"num_experts": 2}, x, 4, y) for x, y in (((), ""), ((), _EP), ((LORA,), ""))),
        ("sft", SPARSE | {"num_experts": 2}, (), 3, ""),  # One rank has no part of the experts.
    ),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture
def compare(ranks, record_property):
    def compare(size, case, **options):
        got = ranks(size).run(train, case, (0, 1, 2))[0]
        record_property("difference", float(assert_same(got, alone(replace(case, layout="")), **options)))

    return compare


def _named(value):
    return value["family"] if isinstance(value, dict) else None


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("scenario", SCENARIOS)
@pytest.mark.parametrize(("model", "size", "layout"), LAYOUTS, ids=_named)
def test_a_layout_matches_one_process(compare, models, model, size, layout, scenario, tied):
    compare(size, Case(scenario, saved_model(models, **model, tie_word_embeddings=tied), layout=layout))


@pytest.mark.parametrize(
    ("scenario", "layout"),
    [
        ("grpo", f"{SP} {_EP} {_CP}"),
        ("value_head", f"{_EP} replicas=2"),
        ("dpo", f"type=megatron {SP} {PP} {_EP}"),
        ("critic", f"type=megatron {_CP} {_EP} {OVERLAP}"),
    ],
)
def test_the_default_suite_tries_each_kind_of_parallelism(compare, models, scenario, layout):
    compare(4, Case(scenario, saved_model(models, **SPARSE, tie_word_embeddings=True), layout=layout))


@pytest.mark.parametrize(("model", "layout"), FAMILIES, ids=_named)
def test_a_family_matches_its_stock_model(compare, models, model, layout):
    compare(2, Case("grpo", saved_model(models, **model), layout=layout))


@pytest.mark.parametrize(("scenario", "model", "overrides", "size", "layout"), OPTIONS, ids=_named)
def test_an_option_does_what_it_does_in_one_process(compare, models, scenario, model, overrides, size, layout):
    compare(size, Case(scenario, saved_model(models, **model), overrides, layout))


@pytest.mark.parametrize("layout", on("torch", ("",), (SP,)))
def test_muon_orthogonalises_whole_matrices(compare, models, layout):
    """It does so in bfloat16, which magnifies rounding."""
    case = Case("sft", saved_model(models, **DENSE), ("train.optimizer.name=muon",), layout)
    compare(2, case, tolerance=2e-3)


@pytest.mark.parametrize(
    ("model", "overrides", "layout"),
    [
        *on("megatron", (ODD, (BF16,), OVERLAP), (ODD_SPARSE, (BF16,), f"{SP} {_EP}")),
        *on("torch", (DENSE, (BF16,), _CP), (SPARSE, (BF16,), f"{SP} {_EP}"), (DENSE, (BF16, LORA), SP)),
        *on("torch", (DENSE, (), "fp8=tensorwise"), (DENSE, (BF16,), "fp8=rowwise")),
        *on("torch", (DENSE | {"intermediate_size": 64}, (), f"{SP} fp8=tensorwise")),
    ],
    ids=_named,
)
def test_a_lower_precision_is_near_float32_and_is_not_it(ranks, models, model, overrides, layout):
    case = Case("value_head", saved_model(models, **model), tuple(set(overrides) - {BF16}))
    got, expected = ranks(2).run(train, replace(case, overrides=overrides, layout=layout), (0, 1, 2))[0], alone(case)
    np.testing.assert_allclose(got.norms, expected.norms, rtol=0.1)
    assert got.norms != pytest.approx(expected.norms, rel=1e-5)
    error, movement = (
        np.mean([np.abs(x - expected.weights[name]).mean() for name, x in other.weights.items()])
        for other in (got, train(case, ()))
    )
    assert error < movement / 3  # FP8 gradients have two bits after the first, and Adam magnifies small ones.


def _own_logprobs(logits, sampling):
    own = logits.tensor_split(dist.get_world_size(), -1)[dist.get_rank()]
    return distribution.log_distribution(own, sampling, dist.group.WORLD).numpy()


@pytest.mark.parametrize("sampling", [Sampling(1, None, 0.5), Sampling(3, None, 0.99), Sampling(2, 900, 0.9)])
def test_filters_on_a_divided_vocabulary_match_a_full_sort(ranks, sampling):
    logits = torch.randn(6, 3001, generator=torch.manual_seed(0)) * torch.arange(1, 7)[:, None]
    got = np.concatenate(ranks(4).run(_own_logprobs, logits, sampling), -1)
    np.testing.assert_allclose(got, plain_distribution(logits, sampling), atol=1e-5)
