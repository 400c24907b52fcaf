"""What `pawl check` refuses of a layout, and the memory that it estimates."""

import json

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from pawl import pipelines
from pawl.cli.main import main
from pawl.components.algorithms.base import build_algorithm
from pawl.components.errors import InputError
from pawl.components.losses.base import sum_counts
from pawl.components.records import Sample
from pawl.infra.pools.sizing import fits_together
from tests.parity import Case, saved_model
from tests.tiny import SHARING

_SIZES = [
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
]
_EXPERTS = {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": True}
# By shipped recipe: its devices, the model's parameters in billions, and its shape.
LARGE = {
    "grpo-1.5b-1gpu": (1, 1.54, "qwen2", (151936, 1536, 8960, 28, 12, 2), {"tie_word_embeddings": True}),
    "grpo-8b-8gpu": (8, 8.19, "qwen3", (151936, 4096, 12288, 36, 32, 8), {}),
    "grpo-30b-moe-32gpu": (
        32, 30.5, "qwen3_moe", (151936, 2048, 6144, 48, 32, 4), _EXPERTS | {"moe_intermediate_size": 768},
    ),
    "sft-235b-moe-256gpu": (
        256, 235, "qwen3_moe", (151936, 4096, 12288, 94, 64, 4), _EXPERTS | {"moe_intermediate_size": 1536},
    ),
}  # fmt: skip
_NEMOTRON_NANO = {
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME", "hidden_size": 2688,
    "num_key_value_heads": 2, "mamba_num_heads": 64, "n_routed_experts": 128, "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856, "moe_shared_expert_intermediate_size": 3712, "max_position_embeddings": 262144,
}  # fmt: skip
_GEMMA_31B = {
    "hidden_size": 5376, "intermediate_size": 21504, "num_hidden_layers": 60, "num_attention_heads": 32,
    "num_key_value_heads": 16, "num_global_key_value_heads": 4, "global_head_dim": 512, "attention_k_eq_v": True,
    "sliding_window": 1024, "hidden_size_per_layer_input": 0, "final_logit_softcapping": 30.0,
}  # fmt: skip
# By shipped recipe: the language model's parameters in billions, and how it differs from transformers' defaults.
FAMILIES = {
    "grpo-qwen3.5-9b-8gpu": (8.95, "qwen3_5", {}),
    "grpo-nemotron-30b-16gpu": (31.6, "nemotron_h", _NEMOTRON_NANO),
    "grpo-gemma4-31b-32gpu": (30.7, "gemma4", {"text_config": _GEMMA_31B, "vision_config": {}}),
    "grpo-glm4.7-30b-16gpu": (29.9, "glm4_moe_lite", {}),
}


@pytest.fixture
def layout_of(toy, tmp_path):
    """From a config alone. A leading dot stands for `train.backend.`"""

    def layout_of(family, words, **changes):
        AutoConfig.for_model(family, **SHARING[family] | changes).save_pretrained(tmp_path)
        overrides = (f"train.backend{word}" if word.startswith(".") else word for word in words.split())
        return pipelines.check(toy, f"model.name={tmp_path}", *overrides, layout_only=True)["layout"]

    return layout_of


@pytest.mark.parametrize("backend", ["torch", "megatron"])
@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("llama", ".tensor_parallel=3", r"tensor_parallel \(3\) must divide the model's 4 attention heads"),
        ("llama", ".tensor_parallel=4 model.lora={}", "2 key-value heads"),
        ("mixtral", ".expert_parallel=8", r"expert_parallel \(8\) must divide the model's 4 experts"),
        ("llama", ".expert_parallel=2", "expert_parallel: .*experts"),
        ("llama", ".context_parallel=2 .workers=3", "multiple of 2, but there are 3"),
        ("llama", ".context_parallel=3 resources.gpus_per_node=8", "multiple of 3, but there are 8"),
        ("llama", ".workers=3", r"3 data-parallel shards, which must divide rollout.* \(32\)"),
        ("llama", "resources.gpus_per_node=8 train.batch_size=4", r"must divide train.batch_size \(4\)"),
        ("llama", ".tensor_parallel=2 algorithm.type=ppo algorithm.critic.workers=1", "critic.workers: with tensor"),
        ("llama", ".sequence_parallel=true", "no effect without tensor_parallel"),
        ("llama", "model.freeze_router=true", "not a mixture of experts"),
    ],
)
def test_either_back_end_refuses_a_layout_that_does_not_divide(layout_of, backend, family, words, message):
    with pytest.raises(InputError, match=message):
        layout_of(family, f".type={backend} {words}")


@pytest.mark.parametrize(
    ("family", "words", "message"),
    [
        ("llama", ".type=megatron .pipeline_parallel=4", "must divide the model's 6 layers"),
        ("llama", ".type=megatron .pipeline_parallel=3 .first_stage_layers=1", "6 layers"),
        ("llama", ".type=megatron .pipeline_parallel=2 .first_stage_layers=6", "6 layers"),
        ("llama", ".type=megatron .pipeline_parallel=2 .first_stage_layers=2 .last_stage_layers=2", "6 layers"),
        ("llama", ".type=megatron .last_stage_layers=2", "no effect without pipeline_parallel"),
        ("qwen3_moe", ".type=megatron .expert_tensor_parallel=32", "16 features of each expert"),
        ("gpt2", ".type=megatron", "Set train.backend.type=torch"),
        ("llama", ".pipeline_parallel=2", "pipeline_parallel"),
        ("llama", ".replicas=2 .tensor_parallel=2 .workers=2", "multiple of 4"),
        ("gpt2", ".tensor_parallel=2", "there is no plan for gpt2"),
        ("llama", ".tensor_parallel=2 .plan.colwise=[mlp.absent]", "is named mlp.absent"),
        ("llama", "model.router_replay=true", "router_replay: this llama model is not a mixture of experts"),
        ("llama", "model.load_balancing_coef=0.1", "load_balancing_coef: this llama model is not a mixture"),
        ("mixtral", "model.router_bias_update_rate=0.1", "have no bias that steers their choice"),
        ("mixtral", "model.router_bias_update_rate=0.1 model.lora={}", "cannot be combined with model.lora"),
        ("mixtral", ".expert_parallel=2 model.lora={}", "divided experts cannot have adapters"),
    ],
)
def test_what_one_back_end_cannot_do_is_refused(layout_of, family, words, message):
    with pytest.raises(InputError, match=message):
        layout_of(family, words, num_hidden_layers=6)


def test_a_run_is_refused_as_the_check_is(toy, tmp_path):
    with pytest.raises(InputError, match="4 attention heads"):
        pipelines.train(toy, "train.backend.tensor_parallel=8", run_dir=tmp_path / "run")
    with pytest.raises(InputError, match="multiple of 2"):
        pipelines.check(toy, "train.backend={tensor_parallel: 2, workers: 3}", recipe_only=True)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", LARGE)
def test_a_large_recipe_fits_its_gpus(name, tmp_path, capsys):
    devices, billions, family, sizes, more = LARGE[name]
    AutoConfig.for_model(family, **dict(zip(_SIZES, sizes, strict=True)), **more).save_pretrained(tmp_path)
    assert main(["check", name, f"model.name={tmp_path}", "--layout-only", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    pools, engine_ranks = result["layout"], result["recipe"]["rollout"]["engine"]["tensor_parallel"]
    assert all(pool["devices"] == devices and pool["bytes_per_device"] < 72e9 for pool in pools.values())
    if devices == 1:  # The engine samples from the trainer's weights, and nothing has to sleep.
        assert pools["trainer"]["parts"]["weights"] == pytest.approx(2e9 * billions, rel=0.01)
        assert "weights" not in pools["engine"]["parts"] and fits_together(pools, 85e9)
    elif "engine" in pools:
        assert pools["engine"]["parts"]["weights"] == pytest.approx(2e9 * billions / engine_ranks, rel=0.01)
        assert not fits_together(pools, 85e9)
    else:  # The fullest stage has 12 of 94 layers, where the average has 11.75.
        assert pools["trainer"]["parts"]["optimiser"] == pytest.approx(12e9 * billions / devices, rel=0.03)


@pytest.mark.families
@pytest.mark.parametrize("name", FAMILIES)
def test_the_recipe_for_a_family_fits_its_gpus_on_the_fast_path(name, tmp_path):
    billions, model_type, sizes = FAMILIES[name]
    AutoConfig.for_model(model_type, **sizes).save_pretrained(tmp_path)
    result = pipelines.check(name, f"model.name={tmp_path}", layout_only=True)
    pools, engine_ranks = result["layout"], result["recipe"]["rollout"]["engine"]["tensor_parallel"]
    assert all(pool["bytes_per_device"] < 72e9 for pool in pools.values())
    assert pools["engine"]["parts"]["weights"] == pytest.approx(2e9 * billions / engine_ranks, rel=0.01)
    assert result["slow_paths"] == []


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_estimate_is_near_what_a_pass_keeps(toy, tmp_path, family, precision):
    model, kept = saved_model(tmp_path, family, hidden_size=64, intermediate_size=192), {}
    overrides = f"model.precision={precision}", "model.max_length=128", "train.microbatch_tokens=128"
    parts = pipelines.check(toy, f"model.name={model}", *overrides, layout_only=True)["layout"]["trainer"]["parts"]
    case, samples = Case("sft", model, overrides), [Sample("0", 0, np.arange(129) % 40, np.arange(129) > 0)]
    trainer, algorithm = case.trainer(), build_algorithm(case.recipe())

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
        trainer.accumulate(
            [samples], algorithm.loss, sum_counts(algorithm.loss, samples), algorithm.sampling, ["policy"]
        )
    for parameter in (parameters := list(trainer.model.parameters())):
        kept.pop(parameter.data_ptr(), None)
    assert parts["weights"] == sum(x.nbytes for x in parameters)
    assert parts["gradients"] == sum(x.grad.nbytes for x in parameters)
    assert parts["optimiser"] == parts["gradients"] * (2 if precision == "float32" else 3)
    estimated = parts["activations"] + parts["logits"]
    assert estimated == pytest.approx(sum(kept.values()), rel=0.2)
