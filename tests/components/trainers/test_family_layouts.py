"""Each family of the manual trains under each layout of the torch back end as it does alone, or is refused."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from pawl.components.errors import InputError
from pawl.components.models.routers import find_routers
from pawl.components.runs.dry_build import dry_build
from tests.mixtures import MIXTURES
from tests.parity import BALANCING, BF16, BIAS, LORA, REPLAY, SP, Case, assert_same, saved_model, train, update

pytestmark = pytest.mark.parallel
_TP, _CP, _EP = "tensor_parallel=2", "context_parallel=2", "expert_parallel=2"
_RECOMPUTE = "train.activation_checkpointing=true"
_DENSE = ("qwen2", "qwen3", "qwen3_5_text", "llama", "gemma3_text", "gemma4_text", "glm4", "nemotron", "smollm3")
_BIASED = ("deepseek_v3", "glm4_moe", "glm4_moe_lite", "nemotron_h")
_CHANGES = {"gemma4_text": {"num_global_key_value_heads": 2}}
_REFUSED = {("llama4_text", _EP): "no plan for the experts"}
CASES = [
    *((family, layout) for family in _DENSE for layout in ("", _TP, SP, _CP)),
    *((family, layout) for family in MIXTURES for layout in ("", _TP, SP, _CP, _EP)),
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@cache
def _alone(case):
    return train(case)


def _compare(ranks, size, case):
    dry_build(case.recipe(), case.files, "policy")
    assert_same(ranks(size).run(train, case)[0], _alone(replace(case, layout="")))


@pytest.mark.parametrize(("family", "layout"), CASES)
def test_a_family_matches_one_process(ranks, models, family, layout):
    overrides = (BALANCING,) * (family in MIXTURES) + (BIAS,) * (family in _BIASED)
    case = Case("sft", saved_model(models, family, **_CHANGES.get(family, {})), (*overrides, _RECOMPUTE), layout)
    if reason := _REFUSED.get((family, layout)):
        with pytest.raises(InputError, match=reason):
            dry_build(case.recipe(), case.files, "policy")
    else:
        _compare(ranks, 2, case)


@pytest.mark.parametrize(
    ("scenario", "family", "overrides", "size", "layout"),
    [
        ("grpo", "deepseek_v3", (REPLAY, BALANCING, BIAS, _RECOMPUTE), 4, f"{SP} {_CP} {_EP}"),
        ("grpo", "qwen3_5_moe_text", (REPLAY, BALANCING), 4, f"{SP} {_CP} {_EP}"),
        ("grpo", "gpt_oss", (REPLAY,), 2, f"{_TP} {_EP}"),
        ("grpo", "gemma4_moe", (REPLAY, _RECOMPUTE), 2, _EP),
        ("value_head", "qwen3_moe", (REPLAY, BALANCING), 2, _CP),
        ("grpo", "glm4_moe_lite", (REPLAY, LORA), 2, SP),
        ("sft", "deepseek_v2", (LORA,), 2, _TP),
        ("sft", "phi3", (), 2, SP),
    ],
)
def test_replay_and_adapters_do_what_they_do_in_one_process(ranks, models, scenario, family, overrides, size, layout):
    _compare(ranks, size, Case(scenario, saved_model(models, family), overrides, layout))


def _router_weights(case):
    """Return the first router's weight as the trainer computes with it after an update, and as engines are sent it."""
    trainer, used = case.trainer(), []
    update(case, trainer, 0)
    router = find_routers(trainer.model.module)[0].module
    sent = {name: x.clone() for bucket in trainer.weight_buckets(5000) for name, x in bucket.items()}
    router.register_forward_pre_hook(lambda *_: used.append(router.weight.detach().clone()))
    update(case, trainer, 1)
    return [x.float().numpy() for x in (used[0], next(x for name, x in sent.items() if name.endswith(".gate.weight")))]


@pytest.mark.parametrize(
    ("family", "overrides", "layout"),
    [
        ("deepseek_v3", (REPLAY, BALANCING, _RECOMPUTE), ""),
        ("nemotron_h", (_RECOMPUTE, "model.freeze_router=true"), _EP),
        ("glm4_moe", (REPLAY,), SP),
    ],
)
def test_a_router_computes_with_the_float32_weights_that_engines_get(ranks, models, family, overrides, layout):
    case = Case("grpo", saved_model(models, family), (BF16, *overrides), layout)
    used, sent = ranks(2).run(_router_weights, case)[0]
    np.testing.assert_array_equal(used, sent)
    assert (torch.tensor(used).bfloat16().float().numpy() != used).any()


def test_heads_are_counted_in_each_layer(models):
    case = Case("sft", saved_model(models, "gemma4_moe", num_global_key_value_heads=1), layout=_TP)
    with pytest.raises(InputError, match="1 key-value heads"):
        dry_build(case.recipe(), case.files, "policy")
