"""What the Megatron back end refuses before a run starts."""

import sys

import pytest
from transformers import AutoConfig

from pawl.components.errors import InputError
from pawl.components.trainers.megatron.support import FAMILIES, require_packages, require_support
from tests.tiny import SHARING

_TO_TORCH = r".*Set train\.backend\.type=torch"


@pytest.fixture
def check(recipe_with):
    def check(family, *overrides, **changes):
        config = AutoConfig.for_model(family, **SHARING[family] | changes)
        recipe = recipe_with("train.backend.type=megatron", *overrides)
        require_support(recipe, recipe.train.backend, config)
        require_packages(recipe.train.backend)

    return check


@pytest.mark.megatron
@pytest.mark.parametrize("family", FAMILIES)
def test_its_families_pass(check, family):
    check(family)


@pytest.mark.parametrize(
    ("family", "overrides", "changes", "message"),
    [
        ("gpt2", (), {}, f"gpt2 models{_TO_TORCH}"),
        ("llama", (), {"attention_bias": True}, f"attention_bias{_TO_TORCH}"),
        ("llama", (), {"hidden_act": "gelu"}, f"gelu{_TO_TORCH}"),
        ("llama", (), {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, f"dynamic rotary{_TO_TORCH}"),
        ("mixtral", (), {"num_experts_per_tok": 1}, f"one expert{_TO_TORCH}"),
        ("llama", ("train.optimizer.name=muon",), {}, f"muon{_TO_TORCH}"),
        ("llama", ("algorithm.type=ppo", "algorithm.critic.optimizer.name=muon"), {}, f"muon{_TO_TORCH}"),
        ("mixtral", ("train.backend.tensor_parallel=2",), {}, "sequence_parallel must be true"),
        ("llama", ("train.backend.expert_tensor_parallel=2",), {}, "has no experts"),
        ("llama", ("train.backend.tensor_parallel=4", "model.lora={}"), {}, "2 key-value heads"),
        ("llama", ("train.backend.bucket_size=1000",), {}, "without overlap"),
        ("llama", ("train.backend.fp8=tensorwise",), {}, "bfloat16"),
    ],
)
def test_what_it_cannot_train_is_refused_with_a_way_out(check, family, overrides, changes, message):
    with pytest.raises(InputError, match=message):
        check(family, *overrides, **changes)


@pytest.mark.parametrize(
    ("package", "command"),
    [
        ("megatron", r"pawl-rl\[megatron\]"),
        pytest.param("transformer_engine", "transformer-engine", marks=pytest.mark.megatron),
    ],
)
def test_a_missing_package_comes_with_its_command(check, monkeypatch, package, command):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=f"pip install '{command}"):
        check("llama", "train.backend.fp8=blockwise", "model.precision=bfloat16")
