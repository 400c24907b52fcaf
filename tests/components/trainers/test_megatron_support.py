"""What the Megatron back end refuses before a run starts."""

import sys

import pytest
from transformers import AutoConfig

from pawl.components.errors import InputError
from pawl.components.trainers.megatron.support import require_packages, require_support
from tests.megatron_families import MODELS, family_config
from tests.tiny import SHARING

_TO_TORCH = r".*Set train\.backend\.type=torch"
_SEQUENCE_PARALLEL = "train.backend.tensor_parallel=2", "train.backend.sequence_parallel=true"
_REUSED_KEYS = {"num_hidden_layers": 3, "layer_types": ["full_attention"] * 3, "num_kv_shared_layers": 1}
_THREE_KEY_HEADS = {"linear_num_key_heads": 3, "linear_num_value_heads": 6}


@pytest.fixture
def check(recipe_with):
    def check(family, *overrides, **changes):
        if family in MODELS:
            config = family_config(family, **changes)
        else:
            config = AutoConfig.for_model(family, **SHARING[family] | changes)
        recipe = recipe_with("train.backend.type=megatron", *overrides)
        require_support(recipe, recipe.train.backend, config)
        require_packages(recipe.train.backend)

    return check


@pytest.mark.megatron
@pytest.mark.parametrize("family", ["llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe", *MODELS])
def test_its_families_pass(check, family):
    check(family)


@pytest.mark.parametrize(
    ("family", "overrides", "changes", "message"),
    [
        ("gpt2", (), {}, f"gpt2 models{_TO_TORCH}"),
        ("llama", (), {"hidden_act": "prelu"}, f"activations with weights{_TO_TORCH}"),
        ("gemma3_text", (), {"use_bidirectional_attention": True}, f"both ways{_TO_TORCH}"),
        ("gemma4_text", (), {"hidden_size_per_layer_input": 8}, f"embedding for each layer{_TO_TORCH}"),
        ("gemma4_text", (), _REUSED_KEYS, f"num_kv_shared_layers{_TO_TORCH}"),
        ("qwen3_5_text", (), {"hidden_act": "gelu"}, f"recurrent layers with the activation gelu{_TO_TORCH}"),
        ("qwen3_5_text", ("model.lora.target_modules=[conv1d]",), {}, f"convolutions{_TO_TORCH}"),
        ("qwen3_5_text", ("train.backend.tensor_parallel=4",), {}, "2 key heads, or groups, of each recurrent"),
        ("nemotron_h", ("train.backend.context_parallel=8",), {}, "4 recurrent heads"),
        ("qwen3_5_text", ("train.backend.context_parallel=2",), _THREE_KEY_HEADS, "3 recurrent key heads"),
        ("deepseek_v3", ("train.backend.expert_parallel=3",), {}, "8 experts"),
        ("deepseek_v3", ("train.backend.pipeline_parallel=2",), {}, "3 layers"),
        ("qwen3_next", _SEQUENCE_PARALLEL, {"shared_expert_intermediate_size": 15}, "15 features of each shared"),
        ("gpt_oss", ("train.backend.expert_tensor_parallel=3",), {}, "32 outputs of each expert"),
        ("llama", (), {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, f"dynamic rotary{_TO_TORCH}"),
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
